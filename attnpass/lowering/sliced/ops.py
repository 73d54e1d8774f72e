"""The portable kernel as registered operators, so that its data-dependent slicing causes no graph break."""

from typing import Any

import torch
from torch import Tensor

from attnpass.graph import operators
from attnpass.lowering.backward import first_order
from attnpass.lowering.planned import check_format, empty_heads, empty_rows, fill_from
from attnpass.lowering.sliced.attend import Problem

_PROBLEM = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks, Tensor plan, Tensor[] operands, "
    "int[] program, float scale, float softcap, float? fill, int flags, bool wants_statistics"
)


def _problem(*arguments: Any) -> Problem:
    given: Any = *arguments[:-3], fill_from(arguments[-3]), *arguments[-2:]
    return Problem(*given)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    check_format(arguments[-2])
    # The operands already have the dtype that autocast chose.
    with torch.autocast(arguments[0].device.type, enabled=False):
        return _problem(*arguments).forward()


def _backward(grad_out: Tensor, grad_lse: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    with torch.autocast(grad_out.device.type, enabled=False):
        return _problem(*arguments).backward(grad_out, grad_lse, wanted)


def _attend(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    return empty_heads(query, value.size(3), rest[-2]), empty_rows(query), empty_rows(query)


def _attend_backward(grad_out: Tensor, grad_lse: Tensor, wanted: list[bool], *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, on in zip(arguments, wanted, strict=False) if on]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:6], *inputs[6])
    ctx.rest = inputs[7:]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad_out: Tensor, _: Tensor, grad_lse: Tensor) -> tuple[Any, ...]:
    saved, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:5])
    operands = list(saved[6:])
    exact = attend_backward(grad_out, grad_lse, wanted, *saved[:6], operands, *ctx.rest)
    grads = iter(first_order(exact, [grad_out, grad_lse, *saved]))
    # torch takes a list for a list of tensors if nothing in it says otherwise, an empty program included.
    nothing = [[None] * len(operands), None if ctx.rest[0] else []]
    return (*(next(grads) if on else None for on in wanted), None, *nothing, *[None] * 5)


attend = operators.opaque(f"attend_sliced({_PROBLEM}) -> (Tensor, Tensor, Tensor)", _forward, _attend, True)
_BACKWARD = f"attend_sliced_backward(Tensor grad_out, Tensor grad_lse, bool[] wanted, {_PROBLEM}) -> Tensor[]"
attend_backward = operators.opaque(_BACKWARD, _backward, _attend_backward, reads_on_host=True)
operators.set_gradient(attend, _differentiate, _save)
