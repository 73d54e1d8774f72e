"""Sorts the axes of hand-written attention into batch, head, query and key."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import sympy

from attnpass.errors import Declined
from attnpass.find.products import Product
from attnpass.graph.nodes import example, shape_of
from attnpass.masks import algebra
from attnpass.masks.emit import axis_split
from attnpass.masks.formula import Formula
from attnpass.masks.terms import Axes, Axis, Term, axes_in
from attnpass.site import Operand, Output


def _total(axes: Sequence[Axis]) -> sympy.Expr:
    return sympy.sympify(math.prod(axis.size for axis in axes))


@dataclass(frozen=True)
class Layout:
    axes: Axes
    kv_head: Axis
    output: Output
    folds: dict[Axis, sympy.Expr]  # each axis of the product, in terms of the finer axes below
    batch: list[Axis]
    heads: list[Axis]  # the first `distinct_heads` tell keys apart; the others share keys
    distinct_heads: int
    query: Axis

    def renaming(self, head: Axis) -> dict[Term, Term]:
        heads = self.heads if head == self.axes.head else self.heads[: self.distinct_heads]
        finer: dict[Term, Term] = {self.query: self.axes.query.value}
        for merged, parts in ((self.axes.batch, self.batch), (head, heads)):
            finer |= zip(parts, algebra.unflatten(merged.value, [part.size for part in parts]), strict=True)
        finer |= dict.fromkeys(self.heads[len(heads) :], sympy.S.Zero)
        return {axis: algebra.substitute(fold, finer) for axis, fold in self.folds.items()}

    def renamed(self, term: Term, head: Axis) -> Term:
        return algebra.substitute(term, self.renaming(head))

    def operand(self, term: Term, head: Axis, token: Axis, feature: Axis) -> Operand:
        return Operand(self.renamed(term, head), (self.axes.batch, head, token, feature))


class Roles:
    """The axes of the product of weights and values. `side` is the position of the weights in it."""

    def __init__(self, product: Product, side: int, weights: Formula, values: Formula) -> None:
        self._node = product.node
        weight_labels, value_labels = product.labels[side], product.labels[1 - side]
        self.key = Axis("k", weights.shape[weight_labels.index(product.summed)])
        sizes = dict(zip(product.out, shape_of(example(product.node)), strict=True))
        features = [label for label in product.out if label not in weight_labels]
        if not features or values.shape[value_labels.index(product.summed)] != self.key.size:
            raise Declined("The second product does not weigh one vector per key.")
        self.feature = Axis("d", sizes[features[-1]])
        self._axes = {
            x: self.feature if x == features[-1] else Axis(f"w{i}", sizes[x]) for i, x in enumerate(product.out)
        }
        self._rows = [axis for label, axis in self._axes.items() if label not in value_labels]
        position = self._axes | {product.summed: self.key}
        self.weight_index = [position[label].value for label in weight_labels]
        self.value_index = [position[label].value for label in value_labels]
        self.weight_sizes = [axis.size for axis in position.values() if axis != self.feature]

    def assign(self, views: Sequence[Term], masks: Sequence[Term], key: Term, value: Term) -> Layout | None:
        """`views` are indices that reshapes gave. None if no axis can be the queries, as in a mixture of experts."""
        axes = list(self._axes.values())
        rows = list(self._rows)
        folds: dict[Axis, sympy.Expr] = {axis: axis.value for axis in axes if axis != self.feature}

        def finer(*terms: Term) -> Term:
            return algebra.substitute(sympy.Tuple(*terms), dict(folds.items()))

        # A mask may divide the queries too, into chunks; that does not make the chunks heads.
        while split := axis_split(finer(*views), axes) or axis_split(finer(*masks), [x for x in axes if x not in rows]):
            axis, outer, inner = split
            for group in (axes, rows):
                if axis in group:
                    group[group.index(axis) : group.index(axis) + 1] = [outer, inner]
            folds = {x: algebra.substitute(f, {axis: outer.value * inner.size + inner.value}) for x, f in folds.items()}
        keyed, valued = axes_in(finer(key)), axes_in(finer(value)) - {self.feature}
        queries = [axis for axis in rows if axis not in keyed]
        if not queries and not valued <= keyed:
            if any(axis.size != 1 for axis in rows):
                raise Declined("Each query has keys of its own, and shares its values.")
            return None
        query = queries[-1] if queries else Axis("single", 1)
        leading = [axis for axis in axes if axis not in (query, self.feature)]
        batch, heads = (leading[:1], leading[1:]) if len(leading) > 1 else ([], leading)
        distinct = [axis for axis in heads if axis in keyed | valued]
        heads = distinct + [axis for axis in heads if axis not in distinct]
        produced = [*batch, *heads, *queries[-1:], self.feature]
        output = Output(self._node, tuple(axis.size for axis in produced), tuple(produced.index(axis) for axis in axes))
        site_axes = Axes.of(_total(batch), _total(heads), query.size, self.key.size)
        return Layout(site_axes, Axis("h", _total(distinct)), output, folds, batch, heads, len(distinct), query)
