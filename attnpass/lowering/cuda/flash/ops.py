"""gpu_flash's operators. Triton is imported by their first call."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from attnpass.graph import operators
from attnpass.lowering import flash_ops
from attnpass.lowering.cuda.flash.plan import Plan, empty_plan
from attnpass.lowering.cuda.flash.replay import replayed
from attnpass.lowering.cuda.flash.variant import CELL
from attnpass.lowering.planned import Flag, check_format, empty_heads, empty_rows
from attnpass.plans.inputs import SCHEMA
from attnpass.plans.reuse import reusable

_hides_nothing = WeakTensorKeyDictionary()  # by a plan's lists, so that the layers of one call share a sync


@replayed
def _plan(*arguments: Any) -> tuple[Tensor, ...]:
    from attnpass.lowering.cuda.flash.planning import make_plan

    return tuple(make_plan(*arguments))


def _fake_plan(_: list[int], operands: list[Tensor], bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    _, queries, keys, outline, _, _, backward = rest
    return tuple(empty_plan(operands, bias, queries, keys, outline, backward))


@replayed
def _launched(*arguments: Any) -> tuple[Tensor, ...]:
    from attnpass.lowering.cuda.flash.launch import Launch

    return Launch(*arguments).forward()


def _forward(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    lists, scale, flags = rest[2], rest[-5], rest[-1]
    check_format(flags)
    if flags & Flag.MAY_BE_FULL.value and _is_full(lists, query):
        with torch.autocast(query.device.type, enabled=False):
            out = F.scaled_dot_product_attention(
                query, key, value, scale=scale, enable_gqa=key.size(1) != query.size(1)
            )
        wanted = empty_heads(query, value.size(3), flags)
        return out if out.stride() == wanted.stride() else wanted.copy_(out), empty_rows(query), empty_rows(query)
    return _launched(query, key, value, *rest)


def _is_full(lists: Tensor, query: Tensor) -> bool:
    if query.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    if lists not in _hides_nothing:
        _hides_nothing[lists] = not lists[:, :, : -(-query.size(2) // CELL), 2].any()
    return bool(_hides_nothing[lists])


@replayed
def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    from attnpass.lowering.cuda.flash.launch import Launch

    return Launch(*arguments[6:]).backward(*arguments[:6])


plan = operators.opaque(
    f"gpu_plan{SCHEMA[:-1]}, Tensor[] outline, float? fill, bool adds_bias, bool backward) -> "
    f"({', '.join(['Tensor'] * len(Plan._fields))})",
    _plan,
    _fake_plan,
)
reusable_plan = reusable(plan)
attend, attend_differentiable = flash_ops.define(
    "gpu_attend", ", ".join(f"Tensor {name}" for name in Plan._fields), "int[] tilings, ", _forward, _backward
)
