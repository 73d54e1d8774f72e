"""The private parts of FlexAttention, which are looked up when a kernel needs them."""

import contextlib
import types
from typing import Any

import torch

from attnpass.compat.names import private

INDEXING = "torch._dynamo._trace_wrapped_higher_order_op.TransformGetItemToIndex"


def indexing_as_in_mods() -> contextlib.AbstractContextManager[Any]:
    """Inside it, indexing by a 0-d tensor does not read that tensor's value."""
    mode: contextlib.AbstractContextManager[Any] = private(INDEXING)()
    return mode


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
