"""The arguments and results that attnpass's own kernels have in common."""

import enum
import math
import operator
from dataclasses import replace

import torch
from torch.fx import Node

from attnpass import compat
from attnpass.compat import mps
from attnpass.lowering.kernel import Attended
from attnpass.masks import algebra, pointwise
from attnpass.masks.emit import Emitter
from attnpass.masks.reading import Fill
from attnpass.masks.terms import TRUE
from attnpass.plans.inputs import PlanInputs
from attnpass.site import Site


class Flag(enum.IntFlag):
    """csrc/ops.cpp has the same bits, for those that the CPU kernel reads."""

    HIDDEN_ADDS_SCORE = 1
    HIDDEN_ADDS_BIAS = 2
    EMPTY_IS_NAN = 4
    BIAS_BY_DISTANCE = 8
    BFLOAT16_SCORES = 16
    FLOAT16_SCORES = 32
    TOKEN_MAJOR = 64  # lay the output out as [batch, query, head, feature]
    MERGED_STATISTICS = 128
    WIDE_OUTPUT = 256  # float32, whatever the operands are
    TF32 = 512
    MAY_BE_FULL = 1024  # if the plan hides nothing, it is worth a host sync to find that out
    MATRIX_UNIT = 2048  # multiply bfloat16 tiles with torch's brgemm
    CONTIGUOUS_OPERANDS = 4096  # for an SDPA that misreads others


# Saved programs hold our operators. The flags' bits from here up count the changes to what their arguments mean.
FORMAT_SHIFT = 16


def check_format(flags: int) -> None:
    if flags >> FORMAT_SHIFT:
        raise RuntimeError(
            f"attnpass: this program's operators have format {(flags >> FORMAT_SHIFT) + 1}, and this release reads "
            "format 1. Upgrade attnpass, or rewrite the program with this release."
        )


def without_unread_rows(site: Site) -> Site:
    """The site with no key for the queries that nothing reads, if such empty rows are cheap and harmless."""
    problem, hides = site.problem, site.problem.reading.fill is Fill.HIDES
    if site.differentiable or problem.dropout:
        is_harmless = hides and site.eager.empty_rows == "zero"
    else:
        is_harmless = hides or problem.reading.fill is Fill.WEIGHTLESS
    if problem.read_rows is TRUE or not is_harmless:
        return site
    mask = problem.reading.mask if problem.mask.keep is TRUE and not problem.causal else problem.mask
    return site.with_problem(mask=replace(mask, keep=algebra.all_of([mask.keep, problem.read_rows])))


def flags(site: Site, bias_by_distance: bool) -> int:
    mask, eager, output = site.problem.mask, site.eager, site.place.output
    # Later views expect eager's strides, and writing them at once saves a copy.
    strides = [site.hint(compat.size_expr(stride)) for stride in site.result.stride()]
    settings = {
        Flag.HIDDEN_ADDS_SCORE: mask.adds_score,
        Flag.HIDDEN_ADDS_BIAS: mask.adds_bias,
        Flag.EMPTY_IS_NAN: eager.empty_rows == "nan",
        Flag.BIAS_BY_DISTANCE: bias_by_distance,
        Flag.BFLOAT16_SCORES: eager.score_dtype == torch.bfloat16,
        Flag.FLOAT16_SCORES: eager.score_dtype == torch.float16,
        Flag.TOKEN_MAJOR: output.order == (0, 2, 1, 3)
        if output.split
        else len(strides) == 4 and strides[2] > strides[1],
        Flag.CONTIGUOUS_OPERANDS: site.target == "mps" and mps.sdpa_misreads_permuted_operands(),
        Flag.MERGED_STATISTICS: eager.merged_statistics,
    }
    return sum(int(flag) for flag, on in settings.items() if on)


def sinks(site: Site, emitter: Emitter) -> Node | None:
    term, dtype = site.problem.sinks, torch.promote_types(site.problem.dtype, torch.float32)
    return None if term is None else emitter.tensor(pointwise.as_float(term, dtype), site.axes)


def tensors(site: Site, inputs: PlanInputs, emitter: Emitter) -> list[Node | None]:
    """Q, K, V, the bias and the sinks."""
    return [*(emitter.whole(x.term, x.axes) for x in site.problem.operands), inputs.bias, sinks(site, emitter)]


def seed(site: Site, emitter: Emitter) -> Node | None:
    """For dropout, from torch's random stream."""
    return emitter.call(torch.randint, 1 << 62, (1,), device=emitter.builder.device) if site.problem.dropout else None


def numbers(site: Site, flags: int) -> tuple[float, float, float | None, float, int]:
    problem = site.problem
    return problem.scale, problem.softcap, fill(site), problem.dropout, flags


def fill(site: Site) -> float | None:
    """As an operator's argument. None stands for -inf, which an AOTInductor package cannot hold."""
    return None if site.problem.mask.fill == -math.inf else site.problem.mask.fill


def fill_from(argument: float | None) -> float:
    return -math.inf if argument is None else argument


def empty_heads(query: torch.Tensor, features: int, flags: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """An uninitialised result, laid out as the flags say."""
    batch, heads, queries, _ = query.shape
    if flags & Flag.TOKEN_MAJOR.value:
        return query.new_empty(batch, queries, heads, features, dtype=dtype).transpose(1, 2)
    return query.new_empty(batch, heads, queries, features, dtype=dtype)


def empty_rows(query: torch.Tensor) -> torch.Tensor:
    """An uninitialised statistic for each row."""
    return query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))


def attended(site: Site, emitter: Emitter, results: Node) -> Attended:
    """Unpack (out, row_max, row_log_sum). Only the last of the two statistics carries a gradient."""
    out = emitter.builder.cast(emitter.call(operator.getitem, results, 0), site.problem.dtype)
    if not site.problem.wants_statistics:
        return Attended(out)
    row_max, row_log_sum = (emitter.call(operator.getitem, results, position) for position in (1, 2))
    return Attended(out, emitter.call(torch.add, row_max, row_log_sum), row_max)
