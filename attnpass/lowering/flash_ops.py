"""The schemas, fake kernels and gradient that the CPU's and the GPU's flash kernels share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnpass import compat
from attnpass.graph import operators
from attnpass.lowering.backward import first_order
from attnpass.lowering.planned import Flag, empty_heads, empty_rows

Implementation = Callable[..., tuple[Tensor, ...]]


def _attend(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    dtype = torch.float32 if rest[-1] & Flag.WIDE_OUTPUT else None
    return empty_heads(query, value.size(3), rest[-1], dtype), empty_rows(query), empty_rows(query)


def _attend_backward(*arguments: Any) -> tuple[Tensor, ...]:
    wants_bias, query, key, value, bias = arguments[5:10]
    grad_bias = query.new_empty((*query.shape[:2], *bias.shape[2:]) if wants_bias else (0,), dtype=torch.float32)
    grad_query = empty_heads(query, query.size(3), arguments[-1])
    return grad_query, key.new_empty(key.shape), value.new_empty(value.shape), grad_bias, empty_rows(query)


def define(
    name: str, plan: str, settings: str, forward: Implementation, backward: Implementation
) -> tuple[compat.OpOverload, compat.OpOverload]:
    """An operator for inference and one for training. A gradient written in Python would slow every inference call."""
    tensors = f"Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks, {plan}, Tensor? seed"
    problem = f"{tensors}, {settings}float scale, float softcap, float? fill, float dropout, int flags"
    count = tensors.count("Tensor")
    attend, differentiable = (
        operators.opaque(f"{x}({problem}) -> (Tensor, Tensor, Tensor)", forward, _attend)
        for x in (name, f"{name}_differentiable")
    )
    attend_backward = operators.opaque(
        f"{name}_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor row_max, Tensor row_log_sum, "
        f"bool wants_bias, {problem}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        backward,
        _attend_backward,
    )

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(*output, *inputs[:count])
        ctx.numbers = inputs[count:]
        ctx.mark_non_differentiable(output[1])

    def differentiate(ctx: Any, grad_out: Tensor, _: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        out, row_max, row_log_sum, *saved = ctx.saved_tensors
        bias, sinks = saved[3:5]
        wants_bias, wants_sinks = ctx.needs_input_grad[3:5]
        if ctx.numbers[-1] & Flag.MERGED_STATISTICS:
            row_max, row_log_sum = row_max + row_log_sum, torch.zeros_like(row_log_sum)
        *grads, grad_bias, row_dot = attend_backward(
            grad_out, grad_lse.contiguous(), out, row_max, row_log_sum, wants_bias, *saved, *ctx.numbers
        )
        grads.append(grad_bias.sum_to_size(bias.shape).to(bias.dtype) if wants_bias else None)
        if wants_sinks:
            weights = torch.exp(sinks - row_max[..., None] - row_log_sum[..., None])
            grads.append((weights * -row_dot[..., None]).sum_to_size(sinks.shape))
        return (*first_order(grads, [grad_out, grad_lse, *saved]), *[None] * (count + len(ctx.numbers) - len(grads)))

    operators.set_gradient(differentiable, differentiate, save)
    return attend, differentiable
