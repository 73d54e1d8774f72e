"""A torch.compile backend for attention masks: `torch.compile(model, backend="attnpass")`."""

from attnpass.backend import explain
from attnpass.config import set_defaults, use
from attnpass.errors import AttnpassWarning, ConfigError, Declined, NoKernelError
from attnpass.extension import Attention, EditableAttention, register_kernel, register_pass, unregister
from attnpass.report.sites import Report, SiteReport
from attnpass.reuse import reuse_plans

__all__ = [
    "Attention",
    "AttnpassWarning",
    "ConfigError",
    "Declined",
    "EditableAttention",
    "NoKernelError",
    "Report",
    "SiteReport",
    "explain",
    "register_kernel",
    "register_pass",
    "reuse_plans",
    "set_defaults",
    "unregister",
    "use",
]
