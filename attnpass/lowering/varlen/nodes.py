"""The nodes that give a plan operator its mask: as an outline if the predicate has one, or else whole."""

import contextlib
import functools
import operator
from collections.abc import Iterator

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch.fx import Node

from attnpass import compat
from attnpass.graph.builder import Builder
from attnpass.lowering.identity import identity
from attnpass.masks import algebra, overflow
from attnpass.masks.describe import band
from attnpass.masks.emit import Emitter
from attnpass.masks.terms import ZERO, Axis, BlockTable, Floor, Holds, IsZero, Load, Term, axes_in, leaves_in
from attnpass.site import Axes, Site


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


def _outline_terms(keep: Boolean, axes: Axes) -> tuple[Term, ...] | None:
    """The fields of an Outline, if the mask is no more than a band, padding and one set of documents."""
    query, key = axes.query, axes.key
    if axes.head in axes_in(keep):
        return None
    firsts, lasts, others = [], [], []
    for test in algebra.conjuncts(keep):
        behind, ahead, _ = band(algebra.unwrapped(test), query, key)
        subject = None if behind is ahead is None else getattr(overflow.exact(test, bare=False), "subject", None)
        if subject is not None and key not in axes_in(limit := subject - (key if ahead is None else -key)):
            firsts.append(-limit) if ahead is None else lasts.append(limit)
        else:
            others.append(test)
    mixed = [overflow.separated(test, query, key) for test in others if {query, key} <= axes_in(test)]
    others = [test for test in others if not {query, key} <= axes_in(test)]
    query_ids = key_ids = ZERO
    if mixed:
        parts = algebra.summands(mixed[0].subject) if len(mixed) == 1 and isinstance(mixed[0], IsZero) else None
        if parts is None or any({query, key} <= axes_in(part) for part in parts):
            return None
        key_ids = sympy.Add(*(part for part in parts if key in axes_in(part)))
        query_ids = algebra.expanded(key_ids - mixed[0].subject)
    live_keys = algebra.all_of(test for test in others if query not in axes_in(test))
    live_queries = algebra.all_of(test for test in others if query in axes_in(test))
    first = functools.reduce(algebra.maximum, firsts) if firsts else ZERO
    last = functools.reduce(algebra.minimum, lasts) if lasts else key.size - 1
    return first, algebra.where(live_queries, last, sympy.S.NegativeOne), query_ids, key_ids, live_keys


def has_outline(keep: Boolean, axes: Axes) -> bool:
    """Whether the mask can be planned without being built."""
    return _outline_terms(_without_blocks(keep)[0], axes) is not None


def shared_plan(site: Site, keep: Boolean, emitter: Emitter, op: compat.OpOverload) -> tuple[Node, Node, Node | None]:
    """(the plan, which rows have a key, the whole mask if it has no outline). Equal masks get the same nodes."""
    axes, builder, call = site.axes, emitter.builder, emitter.call
    sizes, device = (axes.batch.size, axes.query.size, axes.key.size), builder.device
    fields: tuple[Node, ...] = ()
    table, listed, block_shape = None, None, []
    rest, blocks = _without_blocks(keep)
    if (terms := _outline_terms(rest, axes)) is not None:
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

    def plan() -> tuple[Node, Node]:
        arguments = list(fields), listed, block_shape, table, list(sizes), device
        results = call(op, *identity([keep], emitter), *arguments)
        return call(operator.getitem, results, 0), call(operator.getitem, results, 1)

    planned = builder.shared((op, fields, listed, *block_shape, table, sizes, device), plan)
    return *planned, table


@contextlib.contextmanager
def _building_on(device: torch.device, builder: Builder) -> Iterator[None]:
    before, builder.device = builder.device, device
    try:
        yield
    finally:
        builder.device = before
