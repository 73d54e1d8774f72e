"""Which parts of a site's mask were proven when it was compiled, and which are left to each call."""

import math

from attnpass.lowering.kernel import Kernel
from attnpass.masks.describe import Part, parts_of
from attnpass.masks.notation import input_name
from attnpass.masks.scores import SWALLOWS_SCORES
from attnpass.masks.terms import TRUE, Const, Op, Select, Term
from attnpass.site import Site

ZEROS_AND_ONES = (
    "The float mask holds only zeros and ones. It is added to the scores, so it hides nothing. "
    "To hide keys, pass it as booleans."
)
_LEAVES_WEIGHT = -20.0  # a fill above this is within reach of ordinary scores


def proven(site: Site) -> list[str]:
    if site.unexpressed:
        return []
    if site.whole_mask.is_empty and "drop_full_mask" in site.rewrites:
        return ["the mask hides nothing"]
    return [part.words for part in _parts(site) if not part.reads]


def checked(site: Site, kernel: Kernel | None) -> list[str]:
    facts = [part.words + _origin(part) for part in _parts(site) if part.reads]
    if kernel is None or not kernel.reads_mask_values:
        return facts
    mask = site.mask
    if site.drops_mask_if_full:
        facts.append("whether the mask hides anything")
    if mask.keep is not TRUE and mask.hides and mask.fill >= SWALLOWS_SCORES:
        facts.append(f"that Q and K cannot outweigh the fill of {mask.fill:g}")
    return facts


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


def warnings(site: Site) -> list[str]:
    """Those that the code alone gives reason for. A mask that is an input is judged when it is measured."""
    choices = [set(x.args[1:]) for x in summands(site.mask.bias) if isinstance(x, Select)]
    found = any({x.value if isinstance(x, Const) else math.nan for x in both} == {0, 1} for both in choices)
    problems = [ZEROS_AND_ONES] if found else []
    if site.mask.keep is not TRUE and site.mask.fill > _LEAVES_WEIGHT:
        problems.append(f"The fill is {site.mask.fill:g}, so masked keys keep a weight. To hide them, fill with -inf.")
    return problems


def _parts(site: Site) -> list[Part]:
    return [] if site.unexpressed else parts_of(site.whole_mask, site.axes.query, site.axes.key)


def _origin(part: Part) -> str:
    names = sorted(set(name for name in map(input_name, part.reads) if name and f" {name})" not in part.words))
    return f" (from {', '.join(names)})" if names else ""
