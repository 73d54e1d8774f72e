"""Q, K and V of the calls that take them as [..., heads, tokens, features]."""

import math
from collections.abc import Sequence
from dataclasses import replace

import sympy
import torch
from torch.fx import Node

from attnpass import compat
from attnpass.errors import Declined
from attnpass.graph.nodes import example, shape_of
from attnpass.masks import algebra, pointwise
from attnpass.masks.formula import Formula
from attnpass.masks.lift import Lifter
from attnpass.masks.scores import Scores
from attnpass.masks.terms import Axes, Axis
from attnpass.site import Operand, Problem


def site_dtype(scores: Scores, operands: torch.dtype, call: Node) -> torch.dtype:
    dtype = scores.computed_in(operands)
    if dtype == torch.float64 != operands and example(call).device.type != "cpu":
        raise Declined("The scores are float64, and products in float64 would be slow on an accelerator.")
    return dtype


def scaled(problem: Problem, scores: Scores, output: Node) -> Problem:
    """For a call that takes Q, K and V as they are: its problem with the scale and the softcap of `scores`."""
    dtype = site_dtype(scores, problem.dtype, output)
    key, value = (replace(x, term=pointwise.as_float(x.term, dtype)) for x in (problem.key, problem.value))
    query = replace(problem.query, term=scores.scaled_query(problem.query.term, dtype))
    scale = problem.scale * scores.scale
    return replace(problem, dtype=dtype, query=query, key=key, value=value, scale=scale, softcap=scores.softcap)


class HeadLayout:
    """Maps any number of leading dimensions onto one batch axis and one head axis."""

    def __init__(self, inputs: Sequence[Node], out: torch.Tensor, call: Node, lifter: Lifter) -> None:
        query, key, value = (lifter.opaque(x, call).to(out.dtype) for x in inputs)
        *self._batch_sizes, heads = shape_of(out)[:-2] or [sympy.S.One]
        self._rank = out.dim()
        self.axes = Axes.of(sympy.sympify(math.prod(self._batch_sizes)), heads, query.shape[-2], key.shape[-2])
        # Tracing may leave K's and V's lengths as two symbols. Each keeps its own, and kernels check them when run.
        assert isinstance(out, compat.FakeTensor)
        differences = key.shape[-2] - value.shape[-2], query.shape[-1] - key.shape[-1]
        if any(compat.size_hint(difference, out.fake_mode) for difference in differences):
            raise Declined("The sizes of Q, K and V do not agree.")
        kv_heads = {x.shape[-3] for x in (key, value) if len(x.shape) > 2} - {sympy.S.One}
        if len(kv_heads) > 1:
            raise Declined("K and V are not known to have the same number of heads.")
        kv_head = Axis("h", kv_heads.pop() if kv_heads else 1)
        self.operands = (
            self._operand(query, self.axes.head, "q"),
            self._operand(key, kv_head, "k"),
            self._operand(value, kv_head, "k"),
        )

    def index(self, head: Axis, row: Axis, column: Axis) -> tuple[sympy.Expr, ...]:
        batch = algebra.unflatten(self.axes.batch.value, self._batch_sizes)
        return (*batch, head.value, row.value, column.value)[-self._rank :]

    def _operand(self, formula: Formula, head: Axis, token_name: str) -> Operand:
        token, feature = Axis(token_name, formula.shape[-2]), Axis("d", formula.shape[-1])
        return Operand(formula.at(self.index(head, token, feature)), (self.axes.batch, head, token, feature))
