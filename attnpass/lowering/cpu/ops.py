"""The native operators. csrc/ops.cpp implements them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnpass import compat
from attnpass.errors import Declined
from attnpass.graph import operators
from attnpass.lowering import flash_ops
from attnpass.lowering.cpu import build
from attnpass.plans.inputs import SCHEMA, planes
from attnpass.plans.reuse import reusable

_BLOCK = 64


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
    batch, heads = planes(inputs)
    return size + batch * heads * _ceil_div(queries, _BLOCK) * _ceil_div(keys, 8 * _BLOCK)


def _plan(program: list[int], operands: list[Tensor], bias: Tensor | None, _: bool, queries: int, keys: int) -> Tensor:
    return torch.empty(plan_size(program, operands, bias, queries, keys), dtype=torch.int64, device="cpu")


def _loading(name: str) -> Callable[..., Any]:
    """Stands in until the library is loaded, as in a process that runs a saved program and has compiled nothing."""

    def load_and_run(*arguments: Any) -> Any:
        if any(isinstance(x, Tensor) and not x.is_cpu for x in compat.tree_leaves(arguments)):
            raise RuntimeError(f"attnpass: the operands of {name} must be dense CPU tensors.")
        try:
            build.load()
        except Declined as reason:
            raise RuntimeError(f"{reason} `attnpass build` fills its cache ahead of time.") from None
        return compat.run_on_cpu(getattr(torch.ops.attnpass, name).default, *arguments)

    return load_and_run


plan = operators.opaque(f"plan{SCHEMA} -> Tensor", _loading("plan"), _plan)
reusable_plan = reusable(plan)
attend, attend_differentiable = flash_ops.define(
    "attend", "Tensor? plan", "", _loading("attend"), _loading("attend_backward")
)
