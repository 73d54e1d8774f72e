"""What the kernels that follow a run-time plan have in common: the plan's inputs and the call's flags."""

import enum
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.fx import Node

from attnpass import compat
from attnpass.errors import Declined
from attnpass.graph.nodes import example
from attnpass.lowering.identity import identity
from attnpass.lowering.kernel import Attended
from attnpass.masks import pointwise
from attnpass.masks.emit import Emitter
from attnpass.masks.program import Opcode, Program, by_distance, is_view
from attnpass.masks.terms import Axis, Op, Term, axes_in
from attnpass.site import Site

# flex_attention never builds a query x key tensor. Past this many elements, a mod that needs one stays with it.
MAX_TABLE_FOR_FLEX = 1 << 26
_MAX_PROGRAM_DEPTH = 32  # kMaxDepth in csrc/plan.h


class Flag(enum.IntFlag):
    """csrc/ops.cpp has the same bits, but for MERGED_STATISTICS."""

    HIDDEN_ADDS_SCORE = 1
    HIDDEN_ADDS_BIAS = 2
    EMPTY_IS_NAN = 4
    BIAS_BY_DISTANCE = 8
    BFLOAT16_SCORES = 16
    FLOAT16_SCORES = 32
    TOKEN_MAJOR = 64  # lay the output out as [batch, query, head, feature]
    MERGED_STATISTICS = 128
    WIDE_OUTPUT = 256  # float32, whatever the operands are


@dataclass(frozen=True)
class PlanInputs:
    code: tuple[int, ...]
    operands: tuple[Node, ...]
    bias: Node | None
    bias_by_distance: bool


def check_plannable(site: Site, requested: bool) -> None:
    if site.unexpressed:
        raise Declined(site.unexpressed)
    query, key = site.axes.query, site.axes.key
    program = Program.of(site.whole_mask.keep, query, key)
    depth = deepest = 0
    for opcode in program.code[::2]:
        depth += (opcode > Opcode.NOT) - (opcode < Opcode.NOT)
        deepest = max(deepest, depth)
    if deepest > _MAX_PROGRAM_DEPTH:
        raise Declined(f"The mask nests more than {_MAX_PROGRAM_DEPTH} levels deep.")
    if site.spelling != "flex" or requested or site.wants_statistics or site.differentiable:
        return
    bias = _bias(site)
    dense = bias is not None and {query, key} <= axes_in(bias[0]) and not is_view(bias[0], query, key)
    for table in program.computed_tables + ([bias[0]] if bias and dense else []):
        if hint(site, math.prod(axis.size for axis in axes_in(table))) > MAX_TABLE_FOR_FLEX:
            raise Declined("A mod would have to be evaluated into a large query x key tensor.")


def hint(site: Site, size: Term) -> int:
    assert isinstance(site.result, compat.FakeTensor)
    return compat.size_hint(size, site.result.fake_mode)


def _bias(site: Site) -> tuple[Term, tuple[Axis, ...]] | None:
    bias, axes = site.mask.bias, site.axes
    if bias is None:
        return None
    # Kernels widen as they read, which saves a copy.
    while isinstance(bias, Op) and bias.signature.op is pointwise.CAST and _only_widens(bias):
        bias = bias.operands[0]
    if site.score_dtype is None and (relative := by_distance(bias, axes.query, axes.key)) is not None:
        return relative[0], (axes.batch, axes.head, axes.query, relative[1])
    return bias, axes


def _only_widens(cast: Op) -> bool:
    source = cast.signature.operands[0]
    return source is not None and source.is_floating_point and source.itemsize < cast.signature.result.itemsize


def plan_inputs(site: Site, emitter: Emitter) -> PlanInputs:
    axes = site.axes
    program = Program.of(site.whole_mask.keep, axes.query, axes.key)
    operands = tuple(emitter.tensor(term, (*axes[:3], columns)) for term, columns in program.operands)
    code = tuple(map(int, program.code))
    if (bias := _bias(site)) is None:
        return PlanInputs(code, operands, None, False)
    node = emitter.tensor(*bias)
    if example(node).dtype == torch.float64 != site.dtype:
        node = emitter.builder.shared(("narrowed", node), lambda: emitter.builder.cast(node, torch.float32))
    return PlanInputs(code, operands, node, bias[1][3] != axes.key)


def shared_plan(
    site: Site, emitter: Emitter, inputs: PlanInputs, op: Callable[..., torch.Tensor], reusable: bool = True
) -> Node:
    """Sites with equal masks have equal inputs, and so get the same node."""
    lengths = site.axes.query.size, site.axes.key.size

    def plan() -> Node:
        bias = inputs.bias
        if bias is not None and example(bias).requires_grad:
            bias = emitter.call("detach", bias)
        arguments = list(inputs.code), list(inputs.operands), bias, inputs.bias_by_distance, *lengths
        return emitter.call(op, *(identity(site.whole_mask.terms, emitter) if reusable else ()), *arguments)

    return emitter.builder.shared((op, inputs, lengths), plan)


def flags(site: Site, inputs: PlanInputs) -> int:
    # Later views expect eager's strides, and writing them at once saves a copy.
    strides = [hint(site, compat.size_expr(stride)) for stride in site.result.stride()]
    if site.output.split:
        token_major = site.output.order == (0, 2, 1, 3)
    else:
        token_major = len(strides) == 4 and strides[2] > strides[1]
    settings = {
        Flag.HIDDEN_ADDS_SCORE: site.mask.adds_score,
        Flag.HIDDEN_ADDS_BIAS: site.mask.adds_bias,
        Flag.EMPTY_IS_NAN: site.empty_rows == "nan",
        Flag.BIAS_BY_DISTANCE: inputs.bias_by_distance,
        Flag.BFLOAT16_SCORES: site.score_dtype == torch.bfloat16,
        Flag.FLOAT16_SCORES: site.score_dtype == torch.float16,
        Flag.TOKEN_MAJOR: token_major,
        Flag.MERGED_STATISTICS: site.merged_statistics,
    }
    return sum(int(flag) for flag, on in settings.items() if on)


def sinks(site: Site, emitter: Emitter) -> Node | None:
    if site.sinks is None:
        return None
    return emitter.tensor(pointwise.as_float(site.sinks, torch.promote_types(site.dtype, torch.float32)), site.axes)


def empty_heads(query: torch.Tensor, features: int, flags: int) -> torch.Tensor:
    """An uninitialised result, laid out as the flags say."""
    batch, heads, queries, _ = query.shape
    if flags & Flag.TOKEN_MAJOR:
        return query.new_empty(batch, queries, heads, features).transpose(1, 2)
    return query.new_empty(batch, heads, queries, features)


def attended(site: Site, emitter: Emitter, results: Node) -> Attended:
    """Unpack (out, row_max, row_log_sum). Only the last of the two statistics carries a gradient."""
    out = emitter.call(operator.getitem, results, 0)
    if not site.wants_statistics:
        return Attended(out)
    row_max, row_log_sum = (emitter.call(operator.getitem, results, position) for position in (1, 2))
    return Attended(out, emitter.call(torch.add, row_max, row_log_sum), row_max)
