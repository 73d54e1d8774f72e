"""The portable kernel as registered operators, so that its data-dependent slicing causes no graph break."""

from typing import Any

import torch
from torch import Tensor

from attnpass.lowering.backward import first_order
from attnpass.lowering.planned import empty_heads
from attnpass.lowering.sliced.attend import Problem, empty_rows
from attnpass.lowering.sliced.plan import make_plan, plan_size
from attnpass.reuse import reusable

_PROBLEM = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks, Tensor plan, Tensor[] operands, "
    "int[] program, float scale, float softcap, float fill, int flags, bool wants_statistics"
)
_library = torch.library.Library("attnpass", "FRAGMENT")
# They read values on the host, which a captured device graph would not do again.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_library.define(
    "slice_plan(int[] program, Tensor[] operands, Tensor? bias, bool bias_by_distance, SymInt queries, SymInt keys)"
    " -> Tensor",
    tags=_TAGS,
)
_library.define(f"attend_sliced({_PROBLEM}) -> (Tensor, Tensor, Tensor)", tags=_TAGS)
_library.define(
    f"attend_sliced_backward(Tensor grad_out, Tensor grad_lse, bool[] wanted, {_PROBLEM}) -> Tensor[]", tags=_TAGS
)
plan = torch.ops.attnpass.slice_plan.default
reusable_plan = reusable(plan)
attend = torch.ops.attnpass.attend_sliced.default
attend_backward = torch.ops.attnpass.attend_sliced_backward.default


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    # The operands already have the dtype that autocast chose.
    with torch.autocast(arguments[0].device.type, enabled=False):
        return Problem(*arguments).forward()


def _backward(grad_out: Tensor, grad_lse: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    with torch.autocast(grad_out.device.type, enabled=False):
        return Problem(*arguments).backward(grad_out, grad_lse, wanted)


for _op, _kernel in ((plan, make_plan), (attend, _forward), (attend_backward, _backward)):
    _library.impl(_op, _kernel, "CompositeExplicitAutograd")


@torch.library.register_fake(plan, lib=_library)
def _plan(program: list[int], operands: list[Tensor], bias: Tensor | None, _: bool, queries: int, keys: int) -> Tensor:
    return torch.empty(plan_size(operands, bias, queries), dtype=torch.float64, device="cpu")


@torch.library.register_fake(attend, lib=_library)
def _attend(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    return empty_heads(query, value.size(3), rest[-2]), empty_rows(query), empty_rows(query)


@torch.library.register_fake(attend_backward, lib=_library)
def _attend_backward(grad_out: Tensor, grad_lse: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, on in zip(arguments, wanted, strict=False) if on]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:6], *inputs[6])
    ctx.rest = inputs[7:]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad_out: Tensor, _: Tensor, grad_lse: Tensor) -> tuple[Any, ...]:
    saved, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:5])
    operands = list(saved[6:])
    grads = iter(
        first_order(
            attend_backward(grad_out, grad_lse, wanted, *saved[:6], operands, *ctx.rest), [grad_out, grad_lse, *saved]
        )
    )
    # torch takes a list for a list of tensors if nothing in it says otherwise, an empty program included.
    nothing = [[None] * len(operands), None if ctx.rest[0] else []]
    return (*(next(grads) if on else None for on in wanted), None, *nothing, *[None] * 5)


torch.library.register_autograd(attend, _differentiate, setup_context=_save, lib=_library)
