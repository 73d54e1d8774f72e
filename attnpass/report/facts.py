"""Which parts of a site's mask were proven when it was compiled, and which are left to each call."""

import math

from attnpass.masks.describe import Part, parts_of
from attnpass.masks.notation import input_name
from attnpass.masks.terms import TRUE, Const, Op, Select, Term
from attnpass.masks.thresholds import LEAVES_WEIGHT, UNBEATABLE
from attnpass.site import Problem

ZEROS_AND_ONES = (
    "The float mask holds only zeros and ones. It is added to the scores, so it hides nothing. "
    "To hide keys, pass it as booleans."
)


def proven(problem: Problem, rewrites: list[str]) -> list[str]:
    if problem.unexpressed:
        return []
    if problem.whole_mask.is_empty and "drop_full_mask" in rewrites:
        return ["the mask hides nothing"]
    return [part.words for part in _parts(problem) if not part.reads]


def checked(problem: Problem, reads_mask_values: bool) -> list[str]:
    facts = [part.words + _origin(part) for part in _parts(problem) if part.reads]
    if not reads_mask_values:
        return facts
    mask = problem.mask
    if problem.may_be_full:
        facts.append("whether the mask hides anything")
    if mask.keep is not TRUE and mask.hides and mask.fill >= UNBEATABLE:
        facts.append(f"that Q and K cannot outweigh the fill of {mask.fill:g}")
    return facts


def in_effect(rewrites: list[str], problem: Problem, reads_mask_values: bool) -> list[str]:
    """Only a kernel that looks at the mask's values can drop it for being full."""
    return [name for name in rewrites if name != "drop_full_mask" or reads_mask_values or not problem.may_be_full]


def summands(bias: Term | None) -> list[Term]:
    """What was added to the scores, one mask or bias at a time."""
    if isinstance(bias, Op) and bias.signature.name in ("add", "_to_copy") and not bias.signature.keywords:
        return [
            part
            for operand, dtype in zip(bias.operands, bias.signature.operands, strict=True)
            if dtype
            for part in summands(operand)
        ]
    return [] if bias is None else [bias]


def warnings(problem: Problem) -> list[str]:
    """Those that the code alone gives reason for. A mask that is an input is judged when it is measured."""
    choices = [set(x.args[1:]) for x in summands(problem.mask.bias) if isinstance(x, Select)]
    found = any({x.value if isinstance(x, Const) else math.nan for x in both} == {0, 1} for both in choices)
    problems = [ZEROS_AND_ONES] if found else []
    if problem.mask.keep is not TRUE and problem.mask.fill > LEAVES_WEIGHT:
        problems.append(
            f"The fill is {problem.mask.fill:g}, so masked keys keep a weight. To hide them, fill with -inf."
        )
    return problems


def _parts(problem: Problem) -> list[Part]:
    return [] if problem.unexpressed else parts_of(problem.whole_mask, problem.axes.query, problem.axes.key)


def _origin(part: Part) -> str:
    names = sorted(set(name for name in map(input_name, part.reads) if name and f" {name})" not in part.words))
    return f" (from {', '.join(names)})" if names else ""
