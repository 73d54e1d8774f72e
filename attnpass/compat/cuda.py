"""torch's flash and varlen operators, whose arguments differ between releases."""

import torch
from torch._ops import OpOverload

from attnpass.compat.names import private
from attnpass.errors import Declined

# What `varlen_attn` and its gradient call. A graph that held the Python function would bypass the compile caches.
_VARLEN_ARGUMENTS = {
    "_varlen_attn": "query key value cu_seq_q cu_seq_k max_q max_k is_causal scale window_size",
    "_varlen_attn_backward": "grad_out query key value out lse cu_seq_q cu_seq_k max_q max_k is_causal rng_state scale "
    "window_size",
}


def flash_op() -> OpOverload:
    """Unlike SDPA's, this operator's `is_causal` aligns at the bottom right."""
    op: OpOverload = private("torch.ops.aten._scaled_dot_product_flash_attention.default")
    return op


def varlen_op(backward: bool = False) -> OpOverload:
    return _varlen_op("_varlen_attn_backward" if backward else "_varlen_attn")


def _varlen_op(name: str) -> OpOverload:
    """It must start with the arguments that we pass, and have a default for any that a release added."""
    private("torch.nn.attention.varlen")  # registers the operators
    op: OpOverload = private(f"torch.ops.torch_attn.{name}.default")
    names = _VARLEN_ARGUMENTS[name].split()
    known, added = op._schema.arguments[: len(names)], op._schema.arguments[len(names) :]
    if [x.name for x in known] != names or not all(x.has_default_value() for x in added):
        raise Declined(f"The varlen operator of torch {torch.__version__} has arguments that attnpass does not know.")
    return op


def varlen_runs_on(device: torch.device) -> bool:
    return has_kernel(private("torch.ops.aten._flash_attention_forward.default"), device)


def varlen_shares_heads() -> bool:
    """Whether K and V may have fewer heads than Q, which torch 2.11 does not promise."""
    return any(argument.name == "enable_gqa" for argument in varlen_op()._schema.arguments)


def has_kernel(op: OpOverload, device: torch.device) -> bool:
    key = torch._C._dispatch_key_for_device(device.type)
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
