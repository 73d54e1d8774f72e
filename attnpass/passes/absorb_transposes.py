"""On the NPU, take the transposes around attention into the site, since its kernel reads and writes either layout."""

from dataclasses import replace

from torch.fx import Node

from attnpass.graph.nodes import example, shape_of, torch_name
from attnpass.masks import algebra
from attnpass.masks.lift import Origin
from attnpass.masks.terms import Load
from attnpass.site import Operand, Output, Site

_TRANSPOSES = ("transpose", "permute", "swapaxes", "swapdims", "movedim")
_COPIES = ("contiguous", "reshape", "flatten")


def rewrite(site: Site) -> Site | None:
    if site.target != "npu":
        return None
    query, key, value = (_untransposed(x, site) for x in site.problem.operands)
    output, absorbed = _transposed_output(site) or (site.place.output, ())
    if (query, key, value, output) == (*site.problem.operands, site.place.output):
        return None
    site = site.with_place(output=output, consumed=site.place.consumed.union(absorbed))
    return site.simplified(query=query, key=key, value=value)


def _untransposed(operand: Operand, site: Site) -> Operand:
    lifter, sources = site.place.lifter.stopping_at(lambda node: torch_name(node) not in _TRANSPOSES), {}
    for load in operand.term.atoms(Load):
        origin = lifter.origins[load.leaf]
        if isinstance(origin, Origin) and torch_name(origin.node) in _TRANSPOSES and not (origin.after or origin.until):
            source = lifter.read(origin.node, site.place.anchor).at(load.indices)
            if isinstance(source, Load):
                sources[load] = source
    return replace(operand, term=algebra.substitute(operand.term, sources))


def _only_user(node: Node | None, names: tuple[str, ...]) -> Node | None:
    if node is None or len(node.users) != 1:
        return None
    (user,) = node.users
    return user if torch_name(user) in names and example(user).requires_grad == example(node).requires_grad else None


def _transposed_output(site: Site) -> tuple[Output, tuple[Node, Node]] | None:
    """The copy after `out.transpose(...)` as the output. It has no need of the strides that eager gave `out`."""
    node, shape = site.place.output.node, shape_of(site.result)
    transposed = _only_user(node, _TRANSPOSES)
    copy = _only_user(transposed, _COPIES)
    split, order = site.place.output.split or shape, site.place.output.order or tuple(range(len(shape)))
    if transposed is None or copy is None or tuple(split[dim] for dim in order) != shape:
        return None
    if site.place.lifter.index.writers(node) or site.place.lifter.index.reshapers(copy):
        return None
    formula = site.place.lifter.stopping_at(lambda other: other is not transposed).read(transposed, copy)
    axes = formula.axes()
    load = formula.at(axes)
    if not isinstance(load, Load) or load.leaf != site.place.lifter.leaf(node, copy):
        return None
    # A dimension of size 1 leaves no trace in the indices, and can go anywhere.
    ones = (dim for dim, size in enumerate(shape) if size == 1)
    moved = [load.indices.index(axis) if axis in load.indices else next(ones) for axis in axes]
    return Output(copy, split, tuple(order[dim] for dim in moved)), (transposed, copy)
