"""torch's private flash operator."""

import torch
from torch._ops import OpOverload

from attnpass.compat.names import private


def flash_op() -> OpOverload:
    """Unlike SDPA's, this operator's `is_causal` aligns at the bottom right."""
    op: OpOverload = private("torch.ops.aten._scaled_dot_product_flash_attention.default")
    return op


def has_kernel(op: OpOverload, device: torch.device) -> bool:
    key = torch._C._dispatch_key_for_device(device.type)
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
