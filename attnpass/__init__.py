"""A torch.compile backend for attention masks: `torch.compile(model, backend="attnpass")`."""

from attnpass.backend import explain
from attnpass.config import set_defaults, use
from attnpass.errors import AttnpassWarning, ConfigError, NoKernelError
from attnpass.report.sites import Report, SiteReport
from attnpass.reuse import reuse_plans

__all__ = [
    "AttnpassWarning",
    "ConfigError",
    "NoKernelError",
    "Report",
    "SiteReport",
    "explain",
    "reuse_plans",
    "set_defaults",
    "use",
]
