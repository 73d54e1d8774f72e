"""The varlen kernel's operators, so that what depends on a mask's values causes no graph break."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attnpass.lowering.cuda.schedule import FlashSequences, Packed, Schedule, Whole
from attnpass.lowering.varlen.plan import SCHEMA, Planner, Sizes, fake_plan
from attnpass.reuse import reusable

_PROBLEM = "Tensor query, Tensor key, Tensor value, Tensor plan, Tensor? table, float scale"
_planner = Planner(FlashSequences, Packed.of, Whole.of)
_library = torch.library.Library("attnpass", "FRAGMENT")
_library.define("pack_keys(Tensor live_keys, Tensor live_queries) -> (Tensor, Tensor, Tensor, Tensor)")
# They read values on the host, which a captured device graph would not do again.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_library.define(f"varlen_plan{SCHEMA}", tags=_TAGS)
_library.define(f"varlen_attend({_PROBLEM}, bool for_backward) -> (Tensor, Tensor)", tags=_TAGS)
_library.define(f"varlen_attend_backward(Tensor grad, Tensor out, Tensor saved, {_PROBLEM}) -> Tensor[]", tags=_TAGS)
pack_keys = torch.ops.attnpass.pack_keys.default
plan = torch.ops.attnpass.varlen_plan.default
reusable_plan = reusable(plan)
attend = torch.ops.attnpass.varlen_attend.default
attend_backward = torch.ops.attnpass.varlen_attend_backward.default


def _pack_keys(live_keys: Tensor, live_queries: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """From [batch, token] flags: an order of all keys that has the live ones first, which places in it are live,
    where each batch entry's keys start, and which queries have a key. No size depends on a value.
    """
    has_key = live_keys.any(1, keepdim=True)
    # An entry without keys gets one place, which holds zeros, so that the kernel has no empty sequence.
    placed = torch.cat([live_keys[:, :1] | ~has_key, live_keys[:, 1:]], dim=1)
    order = placed.flatten().to(torch.uint8).argsort(descending=True, stable=True)
    starts = F.pad(placed.sum(1).cumsum(0), (1, 0)).int()
    return order, live_keys.flatten()[order], starts, (has_key & live_queries).contiguous()


def _schedule(query: Tensor, key: Tensor, plan: Tensor, table: Tensor | None) -> Schedule:
    return _planner.schedule_of(plan, table, Sizes(query.size(0), query.size(1), key.size(1)), query.device)


def _forward(
    query: Tensor, key: Tensor, value: Tensor, plan: Tensor, table: Tensor | None, scale: float, for_backward: bool
) -> tuple[Tensor, Tensor]:
    if key.shape != value.shape:  # tracing does not always check this, and gathering would hide it
        raise RuntimeError(f"attnpass: K is {tuple(key.shape)} and V is {tuple(value.shape)}.")
    return _schedule(query, key, plan, table).forward((query, key, value), scale, for_backward)


def _backward(grad: Tensor, out: Tensor, saved: Tensor, *problem: Any) -> list[Tensor]:
    query, key, value, plan, table, scale = problem
    return _schedule(query, key, plan, table).backward(grad, (query, key, value), out, saved, scale)


def _fake_pack_keys(live_keys: Tensor, live_queries: Tensor) -> tuple[Tensor, ...]:
    count, new = live_keys.numel(), live_keys.new_empty
    return (
        new(count, dtype=torch.int64),
        new(count),
        new(live_keys.size(0) + 1, dtype=torch.int32),
        new(live_queries.shape),
    )


def _fake_forward(query: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _ = query.shape
    return query.new_empty(query.shape), query.new_empty(
        batch * queries * heads if rest[-1] else 0, dtype=torch.float32
    )


def _fake_backward(grad: Tensor, out: Tensor, saved: Tensor, *problem: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in problem[:3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.scale = inputs[5]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *attend_backward(grad, *ctx.saved_tensors, ctx.scale), *[None] * 4


_KERNELS: list[tuple[Any, Any, Any]] = [
    (pack_keys, _pack_keys, _fake_pack_keys),
    (plan, _planner.plan, fake_plan),
    (attend, _forward, _fake_forward),
    (attend_backward, _backward, _fake_backward),
]
for _op, _kernel, _fake in _KERNELS:
    _library.impl(_op, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(_op, _fake, lib=_library)
torch.library.register_autograd(attend, _differentiate, setup_context=_save, lib=_library)
