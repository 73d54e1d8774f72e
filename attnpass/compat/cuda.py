"""torch's flash, varlen and FlexAttention operators, whose arguments differ between releases."""

import contextlib
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.attention.varlen  # registers the operators
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._guards import tracing
from torch._higher_order_ops.flex_attention import flex_attention
from torch._ops import OpOverload
from torch.nn.attention.flex_attention import BlockMask, _apply_kernel_options

__all__ = ["TransformGetItemToIndex", "flex_attention"]

# Unlike SDPA's, this operator's `is_causal` aligns at the bottom right.
FLASH = torch.ops.aten._scaled_dot_product_flash_attention.default
FLASH_FOR_VARLEN = torch.ops.aten._flash_attention_forward.default

# What `varlen_attn` and its gradient call. A graph that held the Python function would bypass the compile caches.
_VARLEN_ARGUMENTS = {
    "_varlen_attn": "query key value cu_seq_q cu_seq_k max_q max_k is_causal scale window_size",
    "_varlen_attn_backward": "grad_out query key value out lse cu_seq_q cu_seq_k max_q max_k is_causal rng_state scale "
    "window_size",
}


@functools.cache
def _varlen_op(name: str) -> OpOverload | None:
    """The operator, if it starts with the arguments that we pass and has a default for any that a release added."""
    op: OpOverload | None = getattr(getattr(torch.ops.torch_attn, name, None), "default", None)
    names = _VARLEN_ARGUMENTS[name].split()
    arguments = [] if op is None else op._schema.arguments
    known, added = arguments[: len(names)], arguments[len(names) :]
    return op if [x.name for x in known] == names and all(x.has_default_value() for x in added) else None


def has_varlen() -> bool:
    return all(map(_varlen_op, _VARLEN_ARGUMENTS))


def varlen_op(backward: bool = False) -> OpOverload:
    op = _varlen_op("_varlen_attn_backward" if backward else "_varlen_attn")
    assert op is not None
    return op


def varlen_shares_heads() -> bool:
    """Whether K and V may have fewer heads than Q, which torch 2.11 does not promise."""
    return any(argument.name == "enable_gqa" for argument in varlen_op()._schema.arguments)


def has_kernel(op: OpOverload, device: torch.device) -> bool:
    key = torch._C._dispatch_key_for_device(device.type)
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def block_mask_tuple(lengths: Sequence[Any], lists: Sequence[Any], block: int, mask_mod: Any) -> tuple[Any, ...]:
    """`BlockMask.as_tuple()` for values that need not be tensors. `lists` are its eight counts and indices."""
    names = [f"{full}{side}_{x}" for side in ("kv", "q") for full in ("", "full_") for x in ("num_blocks", "indices")]
    mask = BlockMask.__new__(BlockMask)
    # Releases keep adding optional fields.
    vars(mask).update(dict.fromkeys(inspect.signature(BlockMask).parameters))
    vars(mask).update(zip(names, lists, strict=True), seq_lengths=lengths, BLOCK_SIZE=(block, block), mask_mod=mask_mod)
    return tuple(mask.as_tuple())


def in_operands_fake_mode() -> contextlib.AbstractContextManager[Any]:
    """FlexAttention traces its gradient in the backend's fake mode, which is not that of the graph's values."""
    return tracing(None)


def flex_options(operands: Sequence[torch.Tensor], log_sum_exp: bool) -> dict[str, Any]:
    """The kernel options that `flex_attention` would pass on."""
    query, key, value = operands
    return {**_apply_kernel_options(query, key, value, log_sum_exp, None), "OUTPUT_LOGSUMEXP": log_sum_exp}
