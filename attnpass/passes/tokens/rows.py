"""Sets of a stream's rows, as recipes for a boolean [batch or 1, token] tensor that each call computes."""

import math
import operator
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch.fx import Node

from attnpass.masks import algebra, forms, pointwise
from attnpass.masks.emit import Emitter
from attnpass.masks.lift import Lifter, Origin
from attnpass.masks.reading import Fill
from attnpass.masks.terms import TRUE, Axis, Leaf, Term, axes_in, float_dtype, leaves_in
from attnpass.masks.thresholds import FAINT, SWALLOWING
from attnpass.site import Site

Grid = tuple[sympy.Expr, sympy.Expr]


@dataclass(frozen=True)
class Rows:
    identity: Hashable
    needs: tuple[Node, ...] = field(compare=False)  # the graph's own nodes that `make` reads
    make: Callable[[Emitter], Node] = field(compare=False)

    @classmethod
    def where(cls, test: Boolean, batch: Axis, token: Axis, lifter: Lifter) -> "Rows":
        """The rows in which the test holds somewhere along its other axes."""
        sequence, position = Axis("sequence", batch.size), Axis("position", token.size)  # so that equal tests are equal
        test = algebra.substitute(test, {batch: sequence, token: position})
        others = sorted(axes_in(test) - {sequence, position}, key=str)

        def make(emitter: Emitter) -> Node:
            node = emitter.tensor(test, (sequence, *others, position))
            return emitter.call(torch.any, node, tuple(range(1, len(others) + 1))) if others else node

        return cls(test, nodes_read_by([test], lifter), make)


@dataclass(frozen=True)
class Demand:
    """The rows whose values matter. None stands for all of them wherever a Demand is expected."""

    rows: frozenset[Rows] = frozenset()
    # Queries that weigh hidden keys too, for lack of a visible one. A wanted one makes its whole sequence wanted.
    blind: frozenset[Rows] = frozenset()

    def __or__(self, other: "Demand") -> "Demand":
        return Demand(self.rows | other.rows, self.blind | other.blind)

    @property
    def needs(self) -> list[Node]:
        return [node for rows in self.rows | self.blind for node in rows.needs]

    def make(self, grid: Grid, emitter: Emitter) -> Node:
        call = emitter.call
        wanted = _union(self.rows, emitter)
        if self.blind:
            exposed = call(torch.any, call(operator.and_, wanted, _union(self.blind, emitter)), 1, keepdim=True)
            wanted = call(operator.or_, wanted, exposed)
        return emitter.builder.expand(wanted, grid)


def union(sets: Iterable[Rows]) -> Rows:
    first, *others = sets = frozenset(sets)
    identity = tuple(sorted(str(rows.identity) for rows in sets))
    return Rows(identity, tuple(Demand(sets).needs), lambda emitter: _union(sets, emitter)) if others else first


def _union(sets: Iterable[Rows], emitter: Emitter) -> Node:
    # In a fixed order, as the graph's text is a key of the compile caches.
    first, *others = (rows.make(emitter) for rows in sorted(sets, key=lambda rows: str(rows.identity)))
    for other in others:
        first = emitter.call(operator.or_, first, other)
    return first


def nodes_read_by(terms: Iterable[Term], lifter: Lifter) -> tuple[Node, ...]:
    def nodes(leaf: Leaf) -> list[Node]:
        origin = lifter.origins[leaf]
        return [origin.node] if isinstance(origin, Origin) else [x for source in origin.inputs for x in nodes(source)]

    return tuple(node for term in terms for leaf in leaves_in(term) for node in nodes(leaf))


def _is_at_most(bias: Term, limit: float) -> Boolean:
    dtype = torch.promote_types(float_dtype(bias) or torch.float32, torch.float32)
    operands = [pointwise.as_float(bias, dtype), pointwise.constant(limit, dtype)]
    return pointwise.apply(torch.ops.aten.le.Tensor, operands, [dtype, dtype], torch.bool)


def seen_keys(site: Site) -> Boolean:
    """A test that fails for a key with no weight beside a visible one. TRUE if the mask has no padding."""
    reading, axes, lifter = site.problem.reading, site.axes, site.place.lifter
    hides = reading.fill in (Fill.HIDES, Fill.WEIGHTLESS)
    tests = [x for x in algebra.conjuncts(reading.keep) if hides and axes.key in axes_in(x) and leaves_in(x)]
    if hides and (padding := forms.key_padding(reading.keep, axes)) is not TRUE:
        return padding
    # A mask that arrives ready-made may hold padding too. One that is built from comparisons does not.
    given = [x for x in tests if len(x.atoms(Leaf)) == 1 and not x.atoms(sympy.Add)]
    if reading.bias is not None and axes.key in axes_in(reading.bias) and not lifter.needs_gradient(reading.bias):
        sources = nodes_read_by([reading.bias], lifter)
        if sources and all(node.op == "placeholder" for node in sources) and not reading.has_tame_bias:
            given.append(algebra.negation(_is_at_most(reading.bias, SWALLOWING)))
    return algebra.all_of(given)


def blind_queries(site: Site, seen: Boolean) -> Rows | None:
    """The queries that may weigh keys which fail the test `seen`."""
    reading, axes = site.problem.reading, site.axes
    if reading.mask.fill == -math.inf and set(algebra.conjuncts(seen)) <= set(algebra.conjuncts(reading.keep)):
        return None
    strong = reading.keep
    if reading.bias is not None and not reading.has_tame_bias:
        strong = algebra.all_of([strong, algebra.negation(_is_at_most(reading.bias, FAINT))])
    if strong is TRUE:
        return None

    def make(emitter: Emitter) -> Node:
        call = emitter.call
        return call(torch.logical_not, call(torch.all, call(torch.any, emitter.tensor(strong, axes), 3), 1))

    return Rows(("blind", strong, axes), nodes_read_by([strong], site.place.lifter), make)


def whole_sequences(rows: Rows) -> Rows:
    """For another stream: all tokens of the batch entries that have one of these rows."""
    return Rows(("any", rows.identity), rows.needs, lambda x: x.call(torch.any, rows.make(x), 1, keepdim=True))
