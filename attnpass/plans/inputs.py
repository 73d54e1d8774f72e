"""A site's mask as the inputs of a plan operator: a program, its operands and a bias."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from attnpass import compat
from attnpass.errors import Declined
from attnpass.graph.nodes import example
from attnpass.masks.emit import Emitter
from attnpass.masks.program import Opcode, Program, by_distance, is_view
from attnpass.masks.terms import Axis, Term, axes_in
from attnpass.plans.sharing import shared_plan
from attnpass.site import Site

SCHEMA = "(int[] program, Tensor[] operands, Tensor? bias, bool bias_by_distance, SymInt queries, SymInt keys)"
# Where eager builds no query x key tensor, attnpass builds none of more elements than this.
MAX_NEW_TABLE = 1 << 26
_MAX_PROGRAM_DEPTH = 32  # kMaxDepth in csrc/plan.h


def planes(tensors: Sequence[torch.Tensor], dimensions: int = 2) -> list[int]:
    """The leading sizes to which a plan's inputs broadcast."""
    return [next((x.size(d) for x in tensors if compat.size_expr(x.size(d)) != 1), 1) for d in range(dimensions)]


def check_table(site: Site, elements: Term) -> None:
    if not site.eager.builds_mask and site.hint(elements) > MAX_NEW_TABLE:
        raise Declined("A mod would have to be evaluated into a large query x key tensor.")


def check_plannable(site: Site, requested: bool) -> None:
    query, key = site.axes.query, site.axes.key
    program = Program.of(site.problem.whole_mask.keep, query, key)
    depth = deepest = 0
    for opcode in program.code[::2]:
        depth += (opcode > Opcode.NOT) - (opcode < Opcode.NOT)
        deepest = max(deepest, depth)
    if deepest > _MAX_PROGRAM_DEPTH:
        raise Declined(f"The mask nests more than {_MAX_PROGRAM_DEPTH} levels deep.")
    # Inductor's flex kernel, which would take the site instead, may have neither statistics nor gradients.
    if site.eager.builds_mask or requested or site.problem.wants_statistics or site.differentiable:
        return
    bias = bias_of(site)
    dense = bias is not None and {query, key} <= axes_in(bias[0]) and not is_view(bias[0], query, key)
    for table in program.computed_tables + ([bias[0]] if bias and dense else []):
        check_table(site, math.prod(axis.size for axis in axes_in(table)))


def bias_of(site: Site) -> tuple[Term, tuple[Axis, ...]] | None:
    """With its axes. The last is the key, or the distance from the query."""
    bias, axes = site.problem.reading.stored_bias, site.axes
    if bias is None:
        return None
    if site.eager.score_dtype is None and (relative := by_distance(bias, axes.query, axes.key)) is not None:
        return relative[0], (axes.batch, axes.head, axes.query, relative[1])
    return bias, axes


@dataclass(frozen=True)
class PlanInputs:
    code: tuple[int, ...]
    operands: tuple[Node, ...]
    bias: Node | None
    bias_by_distance: bool

    @classmethod
    def of(cls, site: Site, emitter: Emitter) -> "PlanInputs":
        axes, builder = site.axes, emitter.builder
        program = Program.of(site.problem.whole_mask.keep, axes.query, axes.key)
        operands = tuple(emitter.tensor(term, (*axes[:3], columns)) for term, columns in program.operands)
        code = tuple(map(int, program.code))
        if (bias := bias_of(site)) is None:
            return cls(code, operands, None, False)
        node = emitter.tensor(*bias)
        if example(node).dtype == torch.float64 != site.problem.dtype:
            node = builder.shared(("narrowed", node), lambda: builder.cast(node, torch.float32))
        return cls(code, operands, node, bias[1][3] != axes.key)

    def plan(self, op: compat.OpOverload, site: Site, emitter: Emitter, *more: object) -> Node:
        """A call of an operator whose arguments start as in SCHEMA."""
        bias = self.bias
        if bias is not None and example(bias).requires_grad:
            bias = emitter.builder.shared(("detached", bias), lambda: emitter.call("detach", self.bias))
        lengths = site.axes.query.size, site.axes.key.size
        arguments = list(self.code), list(self.operands), bias, self.bias_by_distance, *lengths, *more
        return shared_plan(op, site.problem.whole_mask.terms, arguments, emitter)
