"""The private parts of FlexAttention, which are looked up when a kernel needs them."""

import contextlib
import inspect
import types
from collections.abc import Sequence
from typing import Any

import torch

from attnpass.compat.names import private

OPERATOR = "torch._higher_order_ops.flex_attention.flex_attention"
INDEXING = "torch._dynamo._trace_wrapped_higher_order_op.TransformGetItemToIndex"
BLOCK_MASK = "torch.nn.attention.flex_attention.BlockMask"
OPTIONS = "torch.nn.attention.flex_attention._apply_kernel_options"
TRACING = "torch._guards.tracing"


def require_all() -> None:
    for name in (OPERATOR, INDEXING, BLOCK_MASK, OPTIONS, TRACING):
        private(name)


def operator() -> Any:
    return private(OPERATOR)


def indexing_as_in_mods() -> contextlib.AbstractContextManager[Any]:
    """Inside it, indexing by a 0-d tensor does not read that tensor's value."""
    mode: contextlib.AbstractContextManager[Any] = private(INDEXING)()
    return mode


def block_mask_tuple(lengths: Sequence[Any], lists: Sequence[Any], block: int, mask_mod: Any) -> tuple[Any, ...]:
    """`BlockMask.as_tuple()` for values that need not be tensors. `lists` are its eight counts and indices."""
    names = [f"{full}{side}_{x}" for side in ("kv", "q") for full in ("", "full_") for x in ("num_blocks", "indices")]
    kind = private(BLOCK_MASK)
    mask = kind.__new__(kind)
    # Releases keep adding optional fields.
    vars(mask).update(dict.fromkeys(inspect.signature(kind).parameters))
    vars(mask).update(zip(names, lists, strict=True), seq_lengths=lengths, BLOCK_SIZE=(block, block), mask_mod=mask_mod)
    return tuple(mask.as_tuple())


def in_operands_fake_mode() -> contextlib.AbstractContextManager[Any]:
    """FlexAttention traces its gradient in the backend's fake mode, which is not that of the graph's values."""
    outside: contextlib.AbstractContextManager[Any] = private(TRACING)(None)
    return outside


def flex_attention_on_any_device() -> Any:
    """torch's function with all its checks but that of the device, which refuses the NPU and gradients on the CPU."""
    original = private("torch.nn.attention.flex_attention.flex_attention")
    # Without `__name__`, Dynamo reads these globals and not those of torch's module.
    scope = {name: x for name, x in original.__globals__.items() if name != "__name__"} | {
        "_validate_device": _any_device
    }
    copy = types.FunctionType(original.__code__.replace(), scope, original.__name__, original.__defaults__)
    copy.__kwdefaults__ = original.__kwdefaults__
    return copy


def _any_device(*tensors: torch.Tensor) -> None:
    pass


def kernel_options(operands: Sequence[torch.Tensor], log_sum_exp: bool) -> dict[str, Any]:
    """The options that `flex_attention` would pass on."""
    return {**private(OPTIONS)(*operands, log_sum_exp, None), "OUTPUT_LOGSUMEXP": log_sum_exp}
