"""A torch.compile backend for attention masks: `torch.compile(model, backend="attnpass")`."""

from attnpass.config import set_defaults, use
from attnpass.entry.compare import Comparison, compare
from attnpass.entry.explain import explain
from attnpass.entry.export import rewrite
from attnpass.entry.flex import flex_attention
from attnpass.entry.sdpa import scaled_dot_product_attention
from attnpass.errors import AttnpassWarning, ConfigError, Declined, NoKernelError
from attnpass.extension import Attention, EditableAttention, register_kernel, register_pass, unregister
from attnpass.plans.reuse import reuse_plans
from attnpass.report.records import SiteReport
from attnpass.report.summary import Report

__all__ = [
    "Attention",
    "AttnpassWarning",
    "Comparison",
    "ConfigError",
    "Declined",
    "EditableAttention",
    "NoKernelError",
    "Report",
    "SiteReport",
    "compare",
    "explain",
    "flex_attention",
    "register_kernel",
    "register_pass",
    "reuse_plans",
    "rewrite",
    "scaled_dot_product_attention",
    "set_defaults",
    "unregister",
    "use",
]
