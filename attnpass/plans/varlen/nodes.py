"""The nodes that give a plan operator its mask: as an outline if the predicate has one, or else whole."""

import contextlib
import functools
import operator
from collections.abc import Iterator

import torch
from sympy.logic.boolalg import Boolean
from torch.fx import Node

from attnpass import compat
from attnpass.graph.builder import Builder
from attnpass.masks import algebra, forms
from attnpass.masks.emit import Emitter
from attnpass.masks.terms import Axes, Axis, BlockTable, Floor, Holds, Load, leaves_in
from attnpass.plans.sharing import shared_plan
from attnpass.site import Site


def _without_blocks(keep: Boolean) -> tuple[Boolean, Load | None]:
    """The rest of the mask, and the look-up in a BlockMask's list if that is one of its conditions."""
    tests = algebra.conjuncts(keep)
    for test in tests:
        load = test.subject if isinstance(test, Holds) else None
        is_listing = isinstance(load, Load) and isinstance(load.leaf, BlockTable)
        if (
            load is not None
            and is_listing
            and all(isinstance(x, Floor) and x.args[1].is_Integer for x in load.indices[2:])
        ):
            return algebra.all_of(other for other in tests if other is not test), load
    return keep, None


def _listed_blocks(load: Load, axes: Axes, emitter: Emitter) -> Node:
    grid = Axis("block_row", load.leaf.shape[2]), Axis("block_column", load.leaf.shape[3])
    return emitter.tensor(Load(load.leaf, *load.indices[:2], *(axis.value for axis in grid)), (*axes[:2], *grid))


def has_outline(keep: Boolean, axes: Axes) -> bool:
    """Whether the mask can be planned without being built."""
    return forms.documents(_without_blocks(keep)[0], axes) is not None


def sequence_plan(op: compat.OpOverload, site: Site, emitter: Emitter) -> tuple[Node, Node, Node | None]:
    """(the plan, which rows have a key, the whole mask if it has no outline). Equal masks get the same nodes."""
    keep, axes, builder = site.problem.reading.keep, site.axes, emitter.builder
    sizes, device = (axes.batch.size, axes.query.size, axes.key.size), builder.device
    fields: tuple[Node, ...] = ()
    table, listed, block_shape = None, None, []
    rest, blocks = _without_blocks(keep)
    if (terms := forms.documents(rest, axes)) is not None:
        if blocks is not None:
            listed, block_shape = _listed_blocks(blocks, axes, emitter), [int(x.args[1]) for x in blocks.indices[2:]]
        # A mask that reads no data is outlined on the host, which then has nothing to wait for.
        with _building_on(device if leaves_in(keep) else torch.device("cpu"), builder):
            fields = tuple(
                emitter.tensor(term, (axes.batch, axis))
                for term, axis in zip(terms, [axes.query] * 3 + [axes.key] * 2, strict=True)
            )
    else:
        table = emitter.tensor(keep, axes)
    results = shared_plan(op, [keep], (list(fields), listed, block_shape, table, list(sizes), device), emitter)
    plan, seen = (
        builder.shared((results, n), functools.partial(builder.call, operator.getitem, results, n)) for n in (0, 1)
    )
    return plan, seen, table


@contextlib.contextmanager
def _building_on(device: torch.device, builder: Builder) -> Iterator[None]:
    before, builder.device = builder.device, device
    try:
        yield
    finally:
        builder.device = before
