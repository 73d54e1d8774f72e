"""Passes and kernels that users write, as ordinary functions."""

from attnpass.extension.attention import Attention, EditableAttention
from attnpass.extension.registry import register_kernel, register_pass, unregister

__all__ = ["Attention", "EditableAttention", "register_kernel", "register_pass", "unregister"]
