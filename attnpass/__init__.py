"""A torch.compile backend for attention masks: `torch.compile(model, backend="attnpass")`."""

from attnpass.backend import explain
from attnpass.config import set_defaults, use
from attnpass.errors import AttnpassWarning, ConfigError, NoKernelError
from attnpass.report.sites import Report, SiteReport

__all__ = ["AttnpassWarning", "ConfigError", "NoKernelError", "Report", "SiteReport", "explain", "set_defaults", "use"]
