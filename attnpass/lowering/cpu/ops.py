"""Schemas, fake kernels and gradients of the native operators. csrc/ops.cpp implements them."""

from typing import Any

import torch
from torch import Tensor

from attnpass import compat
from attnpass.graph import operators
from attnpass.lowering.backward import first_order
from attnpass.lowering.planned import Flag, empty_heads, empty_rows
from attnpass.plans.inputs import SCHEMA
from attnpass.plans.reuse import reusable

_BLOCK = 64
_PROBLEM = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks, Tensor? plan, Tensor? seed, "
    "float scale, float softcap, float fill, float dropout, int flags"
)


def _ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def plan_size(program: list[int], operands: list[Tensor], bias: Tensor | None, queries: int, keys: int) -> int:
    """The layout of PlanBuilder in csrc/plan_op.h. One flat buffer, so that no size of it is ever guarded on."""

    def blocks(x: Tensor) -> int:
        return x.size(0) * x.size(1) * _ceil_div(x.size(2), _BLOCK)

    size = 18 + 6 * len(program)
    size += sum(blocks(x) * x.size(3) if x.dtype == torch.bool else x.numel() for x in operands)
    if bias is not None:
        size += blocks(bias) * (bias.size(3) + 2)
    inputs = operands if bias is None else [*operands, bias]
    batch, heads = (next((x.size(d) for x in inputs if compat.size_expr(x.size(d)) != 1), 1) for d in (0, 1))
    return size + batch * heads * _ceil_div(queries, _BLOCK) * _ceil_div(keys, 8 * _BLOCK)


def _plan(program: list[int], operands: list[Tensor], bias: Tensor | None, _: bool, queries: int, keys: int) -> Tensor:
    return torch.empty(plan_size(program, operands, bias, queries, keys), dtype=torch.int64, device="cpu")


def _attend(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    out = empty_heads(query, value.size(3), rest[-1])
    return out.float() if rest[-1] & Flag.WIDE_OUTPUT else out, empty_rows(query), empty_rows(query)


def _attend_backward(*arguments: Any) -> tuple[Tensor, ...]:
    wants_bias, query, key, value, bias = arguments[5:10]
    grad_bias = query.new_empty((*query.shape[:2], *bias.shape[2:]) if wants_bias else (0,), dtype=torch.float32)
    grad_query = empty_heads(query, query.size(3), arguments[-1])
    return grad_query, key.new_empty(key.shape), value.new_empty(value.shape), grad_bias, empty_rows(query)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *inputs[:7])
    ctx.numbers = inputs[7:]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad_out: Tensor, _: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
    out, row_max, row_log_sum, *tensors = ctx.saved_tensors
    bias, sinks = tensors[3:5]
    wants_bias, wants_sinks = ctx.needs_input_grad[3:5]
    if ctx.numbers[-1] & Flag.MERGED_STATISTICS:
        row_max, row_log_sum = row_max + row_log_sum, torch.zeros_like(row_log_sum)
    *grads, grad_bias, row_dot = attend_backward(
        grad_out, grad_lse.contiguous(), out, row_max, row_log_sum, wants_bias, *tensors, *ctx.numbers
    )
    grads.append(grad_bias.sum_to_size(bias.shape).to(bias.dtype) if wants_bias else None)
    if wants_sinks:
        weights = torch.exp(sinks - row_max[..., None] - row_log_sum[..., None])
        grads.append((weights * -row_dot[..., None]).sum_to_size(sinks.shape))
    return (*first_order(grads, [grad_out, grad_lse, *tensors]), *[None] * (12 - len(grads)))


plan = operators.opaque(f"plan{SCHEMA} -> Tensor", None, _plan)
reusable_plan = reusable(plan)
# Two names for one kernel: a gradient written in Python would cost every inference call a trip through Python.
attend = operators.opaque(f"attend({_PROBLEM}) -> (Tensor, Tensor, Tensor)", None, _attend)
attend_differentiable = operators.opaque(
    f"attend_differentiable({_PROBLEM}) -> (Tensor, Tensor, Tensor)", None, _attend
)
attend_backward = operators.opaque(
    "attend_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor row_max, Tensor row_log_sum, "
    f"bool wants_bias, {_PROBLEM}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    None,
    _attend_backward,
)
operators.set_gradient(attend_differentiable, _differentiate, _save)
