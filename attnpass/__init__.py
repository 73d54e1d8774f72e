"""A torch.compile backend for attention masks: `torch.compile(model, backend="attnpass")`."""

from attnpass.backend import explain
from attnpass.config import set_defaults, use
from attnpass.errors import AttnpassWarning, ConfigError, Declined, NoKernelError
from attnpass.extension import Attention, EditableAttention, register_kernel, register_pass, unregister
from attnpass.plans.reuse import reuse_plans
from attnpass.report.records import SiteReport
from attnpass.report.summary import Report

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
