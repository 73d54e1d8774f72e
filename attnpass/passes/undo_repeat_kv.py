"""Give the kernel K and V as they were before their heads were repeated for grouped-query attention."""

from collections.abc import Callable

import sympy
import torch
from torch.fx import Node

from attnpass.graph.nodes import example, reads_values, shape_of
from attnpass.masks import algebra
from attnpass.masks.lift import Origin
from attnpass.masks.terms import Axis, Floor, Load, Op, Select, Term, axes_in, float_dtype, leaves_in
from attnpass.site import Operand, Site

_LONGEST_CHAIN = 10


def rewrite(site: Site) -> Site | None:
    key, value = _unrepeated(site.problem.key, site), _unrepeated(site.problem.value, site)
    if key is None or value is None or key.axes[1] != value.axes[1]:
        return None
    return site.simplified(key=key, value=value)


def _unrepeated(operand: Operand, site: Site) -> Operand | None:
    loads = list(operand.term.atoms(Load))
    origin = site.place.lifter.origins[loads[0].leaf] if len(loads) == 1 else None
    if not isinstance(origin, Origin) or origin.after or origin.until:
        return None
    size = sympy.prod(loads[0].leaf.shape)

    def is_smaller(node: Node) -> bool:
        return bool(sympy.expand(sympy.prod(shape_of(example(node))) - size) != 0)

    if not _leads_to(origin.node, is_smaller):
        return None
    source = site.place.lifter.stopping_at(is_smaller).read(origin.node, site.place.anchor).at(loads[0].indices)
    if not _is_copy(source) or float_dtype(source) != float_dtype(loads[0]):
        return None
    term, (batch, head, *inner) = algebra.substitute(operand.term, {loads[0]: source}), operand.axes
    if head.size != 1 and head not in axes_in(term):
        return Operand(term, (batch, Axis("h", 1), inner[0], inner[1]))
    for quotient in term.atoms(Floor):
        count = algebra.exact_quotient(head.size, quotient.args[1])
        if quotient.args[0] == head and count is not None:
            kv_head = Axis("h", count)
            grouped = algebra.substitute(term, {quotient: kv_head.value})
            if head not in axes_in(grouped):
                return Operand(grouped, (batch, kv_head, inner[0], inner[1]))
    return None


def _leads_to(node: Node, is_smaller: Callable[[Node], bool]) -> bool:
    """Whether a short chain of ops makes `node` from a smaller tensor. Lifting all that lies behind K would be slow."""
    for _ in range(_LONGEST_CHAIN):
        tensors = [x for x in node.all_input_nodes if isinstance(example(x), torch.Tensor) and reads_values(node, x)]
        as_large = [x for x in tensors if not is_smaller(x)]
        if len(as_large) != 1:
            return bool(tensors) and not as_large
        (node,) = as_large
    return False


def _is_copy(term: Term) -> bool:
    """One element of one tensor, perhaps cast or scaled on the way."""
    return (
        len(leaves_in(term)) == 1
        and len(term.atoms(Load)) == 1
        and not term.has(Select)
        and isinstance(term, Load | Op)
    )
