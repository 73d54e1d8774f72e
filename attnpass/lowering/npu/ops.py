"""The planned kernel as registered operators, so that what depends on a mask's values causes no graph break."""

from typing import Any

import torch
from torch import Tensor

from attnpass.lowering.npu import vendor
from attnpass.lowering.npu.schedule import Schedule, statistics_size
from attnpass.lowering.npu.sequences import FusionSequences
from attnpass.lowering.varlen.plan import SCHEMA, Planner, Sizes, fake_plan
from attnpass.reuse import reusable

_PROBLEM = "Tensor query, Tensor key, Tensor value, Tensor plan, Tensor? table, str layout, float scale"
_planner = Planner(FusionSequences, Schedule.of, Schedule.whole)
_library = torch.library.Library("attnpass", "FRAGMENT")
# They read values on the host, which a captured device graph would not do again.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_library.define(f"npu_plan{SCHEMA}", tags=_TAGS)
_library.define(f"npu_attend({_PROBLEM}, bool for_backward) -> (Tensor, Tensor)", tags=_TAGS)
_library.define(f"npu_attend_backward(Tensor grad, Tensor out, Tensor statistics, {_PROBLEM}) -> Tensor[]", tags=_TAGS)
_library.define("npu_compressed_mask(Tensor like) -> Tensor")
plan = torch.ops.attnpass.npu_plan.default
reusable_plan = reusable(plan)
attend = torch.ops.attnpass.npu_attend.default
attend_backward = torch.ops.attnpass.npu_attend_backward.default
compressed_mask = torch.ops.attnpass.npu_compressed_mask.default


def _compressed_mask(like: Tensor) -> Tensor:
    """A compiler that traces this gets a mask of its own, since it may reuse an operator's result as scratch memory."""
    return vendor.compressed_mask(like.device) if type(like) is Tensor else vendor.new_compressed_mask(like.device)


def _schedule(query: Tensor, key: Tensor, plan: Tensor, table: Tensor | None, layout: str) -> Schedule:
    tokens = layout.index("S")
    return _planner.schedule_of(plan, table, Sizes(query.size(0), query.size(tokens), key.size(tokens)), query.device)


def _forward(
    query: Tensor, key: Tensor, value: Tensor, plan: Tensor, table: Tensor | None, layout: str, *rest: Any
) -> tuple[Tensor, Tensor]:
    if key.shape != value.shape:  # tracing does not always check this, and slicing would hide it
        raise RuntimeError(f"attnpass: K is {tuple(key.shape)} and V is {tuple(value.shape)}.")
    return _schedule(query, key, plan, table, layout).forward(query, key, value, layout, *rest)


def _backward(grad: Tensor, out: Tensor, statistics: Tensor, *problem: Any) -> list[Tensor]:
    query, key, value, plan, table, layout, scale = problem
    schedule = _schedule(query, key, plan, table, layout)
    return schedule.backward(grad, (query, key, value), out, statistics, layout, scale)


_library.impl(compressed_mask, _compressed_mask, "CompositeImplicitAutograd")
for _op, _kernel in ((plan, _planner.plan), (attend, _forward), (attend_backward, _backward)):
    _library.impl(_op, _kernel, "CompositeExplicitAutograd")
torch.library.register_fake(plan, fake_plan, lib=_library)


@torch.library.register_fake(attend, lib=_library)
def _attend(query: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(statistics_size(query) if rest[-1] else 0, dtype=torch.float32)


@torch.library.register_fake(attend_backward, lib=_library)
def _attend_backward(grad: Tensor, out: Tensor, statistics: Tensor, *problem: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in problem[:3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.layout_and_scale = inputs[5:7]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *attend_backward(grad, *ctx.saved_tensors, *ctx.layout_and_scale), *[None] * 5


torch.library.register_autograd(attend, _differentiate, setup_context=_save, lib=_library)
