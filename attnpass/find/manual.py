"""Hand-written attention, found from its softmax.

Everything is lifted as terms over the axes of the second product. Permutes, views and folded heads then
show up only in the indices of those terms, which say what each axis means.
"""

import math
import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch.fx import Node

from attnpass.errors import Declined
from attnpass.find import surroundings, zeroing
from attnpass.find.operands import site_dtype
from attnpass.find.products import Product, as_product
from attnpass.find.roles import Roles
from attnpass.find.ties import with_halved_gradient
from attnpass.graph.checks import require_plain, require_replaceable
from attnpass.graph.nodes import (
    argument,
    as_number,
    example,
    is_torch_call,
    name_of,
    shape_of,
    torch_name,
    value_readers,
    written_by,
)
from attnpass.masks import pointwise
from attnpass.masks.formula import Formula, Index, with_item
from attnpass.masks.lift import Lifter, Origin
from attnpass.masks.scores import Peeler, Scores
from attnpass.masks.terms import Axis, Load, Op, Term, axes_in, leaves_in
from attnpass.site import Eager, Place, Problem, Site

aten = torch.ops.aten
_HALF = (torch.float16, torch.bfloat16)


def find(node: Node, lifter: Lifter) -> Site | None:
    if torch_name(node) not in surroundings.SOFTMAXES or not isinstance(argument(node, 1, "dim"), int):
        return None
    carriers, second = _product_after(node, lifter)
    if second is None:
        _refuse_if_between_products(node, carriers)
        return None
    require_plain([node, second.node, *second.operands])
    if (match := _Match(node, second, carriers, lifter)).follows_a_product():
        return match.site()
    if not (scores := surroundings.scores_before(node)):
        return None
    # A long mask may have taken the scores past the lifter's budget. Then the masks alone become leaves.
    plainer = lifter.stopping_at(lambda x: x not in scores and x not in carriers)
    if (match := _Match(node, second, carriers, plainer)).follows_a_product():
        return match.site()
    unknown = max(
        (x for x in scores if x is not node and not plainer.understands(x) and not as_product(x)), default=None
    )
    if unknown is None:
        raise Declined("The scores go through more steps than can be analysed.")
    raise Declined(f"The scores go through `{name_of(unknown)}`, which no kernel applies there.")


def _refuse_if_between_products(softmax: Node, carriers: set[Node]) -> None:
    if not surroundings.scores_before(softmax):
        return
    products, between = surroundings.products_after(softmax)
    if products:
        steps = (x for x in between if x not in carriers and torch_name(x) not in ("view", "reshape"))
        unknown = min(steps, default=between[-1])
        raise Declined(f"The weights go through `{name_of(unknown)}` before the second product.")
    output = softmax.graph.output_node()
    if not carriers.isdisjoint(output.all_input_nodes) and surroundings.line_of_graph_break(output):
        raise Declined(surroundings.why_needed_outside(output))


def _product_after(softmax: Node, lifter: Lifter) -> tuple[set[Node], Product | None]:
    """The nodes that carry the weights on, and the first product that takes them."""
    carriers, pending = {softmax}, [softmax]
    while pending:
        for user in value_readers(pending.pop(0)):
            if (product := as_product(user)) is not None:
                return carriers, product
            if user in carriers or user.op == "output" or len(carriers) > 32:
                continue
            if torch_name(user) == "dropout" or lifter.understands(user):
                carriers.add(user)
                pending.append(user)
    return carriers, None


def _under_casts(term: Term) -> Term:
    while isinstance(term, Op) and term.signature.op is pointwise.CAST and term.signature.result.is_floating_point:
        term = term.operands[0]
    return term


@dataclass(frozen=True)
class _Factors:
    """The first product at one element of the weights."""

    product: Product
    load: Load
    query: Term
    key: Term
    feature: Axis


class _Match:
    def __init__(self, softmax: Node, second: Product, carriers: set[Node], lifter: Lifter) -> None:
        self.softmax, self.second, self.carriers, self.lifter = softmax, second, carriers, lifter
        self.side = 0 if second.operands[0] in carriers else 1
        self.input: Node = argument(softmax, 0, "input")
        self.logits = lifter.read(self.input, softmax).to(example(softmax).dtype)
        self.dim = argument(softmax, 1, "dim") % max(len(self.logits.shape), 1)
        self.dropout = 0.0
        self.zeroing: tuple[Boolean, bool] | None = None

    def site(self) -> Site | None:
        second, lifter = self.second, self.lifter
        require_replaceable(second.node, lifter.index)
        weights = lifter.read(second.operands[self.side], second.node)
        values = lifter.opaque(second.operands[1 - self.side], second.node).to(example(second.node).dtype)
        roles = Roles(second, self.side, weights, values)
        index = self._softmax_index(weights.at(roles.weight_index))
        sink = self._column_of_sink(index, roles.key)
        if second.added is not None or second.alpha != 1:
            raise Declined("The second product also scales or adds.")
        if self.dropout and math.prod(roles.weight_sizes) != math.prod(weights.shape):
            raise Declined("Dropped weights are shared between heads.")
        # With several products, as in relative attention, the others are a bias to the first that fits.
        products, reasons = list(self._products_in(self._logit(index))), []
        for load, product in products:
            try:
                if (site := self._site_of(load, product, roles, values, index, sink)) is not None:
                    return site
            except Declined as reason:
                reasons.append(reason)
        if reasons or not products:
            raise reasons[0] if reasons else Declined("The scores do not come from one product of queries and keys.")
        return None

    def _site_of(
        self, load: Load, product: Product, roles: Roles, values: Formula, index: Index, sink: sympy.Expr | None
    ) -> Site | None:
        """With this product as that of queries and keys. None if it is a router's."""
        second, lifter = self.second, self.lifter
        require_plain([product.node, *product.operands])
        if (factors := self._factors(load, product, roles.key)) is None:
            return None
        scores = self._scores(self._logit(index), load, product, roles.key)
        dtype = site_dtype(scores, torch.promote_types(example(factors.product.node).dtype, values.dtype), second.node)
        query = scores.scaled_query(factors.query, dtype)
        key, value = pointwise.as_float(factors.key, dtype), values.to(dtype).at(roles.value_index)
        sinks = None if sink is None else self._logit(with_item(index, self.dim, sink))
        consumed = self._between(factors.product.node, [query, key, value, *scores.mask.terms, *filter(None, [sinks])])
        layout = roles.assign([*index, *factors.load.indices], scores.mask.terms, key, value)
        if layout is None:
            return None
        problem = Problem(
            layout.axes,
            dtype,
            layout.operand(query, layout.axes.head, layout.axes.query, factors.feature),
            layout.operand(key, layout.kv_head, layout.axes.key, factors.feature),
            layout.operand(value, layout.kv_head, layout.axes.key, roles.feature),
            scale=scores.scale,
            mask=scores.mask.substituted(layout.renaming(layout.axes.head)),
            softcap=scores.softcap,
            sinks=None if sinks is None else layout.renamed(sinks, layout.axes.head),
            dropout=self.dropout,
        )
        problem = with_halved_gradient(problem, scores.halved_at, lifter)
        has_zeros = torch_name(self.softmax) == "_safe_softmax"
        if self.zeroing is not None and zeroing.tests_for_a_key(
            self.zeroing[0], self.logits.at(index), roles.key, lifter
        ):
            has_zeros = self.zeroing[1]
        elif self.zeroing is not None:
            kept = layout.renamed(self.zeroing[0], layout.axes.head)
            self._require_made_outside([kept], consumed)
            problem, zeroes = zeroing.with_zeros(problem, kept, self.zeroing[1], lifter)
            has_zeros |= zeroes
        rounded_in = scores.rounded_in if scores.rounded_in in _HALF else None
        eager = Eager("zero" if has_zeros else "nan", score_dtype=rounded_in)
        place = Place(lifter, second.node, layout.output, consumed, producers=lifter.producers(self.input))
        return Site(problem, eager, place)

    def _node_of(self, term: Term) -> Node | None:
        """The node that a Load reads, if it does so before any write."""
        origin = self.lifter.origins.get(term.leaf) if isinstance(term, Load) else None
        return origin.node if isinstance(origin, Origin) and origin.after is None else None

    def follows_a_product(self) -> bool:
        logit = self.logits.at(self.logits.axes())
        if self.logits.shape and any(self._products_in(logit)):
            return True
        index = self.lifter.index
        origins = [x for x in map(self.lifter.origins.get, leaves_in(logit)) if isinstance(x, Origin)]
        if any(origin.after is not None and as_product(index.aliases(origin.node)[0]) for origin in origins):
            raise Declined("The scores are changed in place in a way that is not understood.")
        return False

    def _products_in(self, term: Term) -> Iterator[tuple[Load, Product]]:
        found = [(load, node) for load in term.atoms(Load) if (node := self._node_of(load)) is not None]
        for load, node in sorted(found, key=lambda pair: (self.lifter.index.position[pair[1]], str(pair[0]))):
            if (product := as_product(node)) is not None:
                yield load, product

    def _dropout_of(self, term: Term) -> Node | None:
        """The dropout, in place or not, whose result a Load reads."""
        origin = self.lifter.origins.get(term.leaf) if isinstance(term, Load) else None
        if not isinstance(origin, Origin) or torch_name(node := origin.after or origin.node) != "dropout":
            return None
        return node if written_by(node) == ([origin.node] if origin.after else []) else None

    def _softmax_index(self, weight: Term) -> Index:
        load = _under_casts(weight)
        if not self.dropout and (node := self._dropout_of(load)) is not None:
            training = argument(node, 2, "training", node.kwargs.get("train", True))
            self.dropout = as_number(argument(node, 1, "p", 0.5)) if training else 0.0
            return self._softmax_index(self.lifter.read(argument(node, 0, "input"), node).at(load.indices))
        sources = [x.leaf for x in load.atoms(Load) if self._node_of(x) in self.carriers]
        if self.zeroing is None and len(sources) == 1 and (found := zeroing.zeroed(load, sources[0])) is not None:
            self.zeroing = found[1:]
            return self._softmax_index(found[0])
        if self._node_of(load) is not self.softmax:
            raise Declined("The weights are changed between the softmax and the second product.")
        return tuple(load.indices)

    def _logit(self, index: Index) -> Term:
        """The softmax's input, less a subtraction of the row's maximum, which changes nothing."""
        term = self.logits.at(index)
        difference = _under_casts(term)
        if not isinstance(difference, Op) or difference.signature.name != "sub" or difference.signature.keywords:
            return term
        logit, shift = difference.operands
        if isinstance(shift, Op) and shift.signature.op is pointwise.DETACH:
            shift = shift.operands[0]
        node = self._node_of(shift)
        if node is not None and (node.target, node.args[1:]) in ((operator.getitem, (0,)), (getattr, ("values",))):
            node = argument(node, 0, "")
        if node is None or torch_name(node) not in ("max", "amax"):
            return term
        source = self.lifter.read(argument(node, 0, "input"), node)
        dims = [(self.dim - back,) for back in (0, len(index))]
        dim = argument(node, 1, "dim")
        same_rows = (
            tuple(dim) if isinstance(dim, list | tuple) else (dim,)
        ) in dims and source.shape == self.logits.shape
        kept_dim = shift.indices == with_item(index, self.dim, sympy.S.Zero)
        same_row = kept_dim or shift.indices == index[: self.dim] + index[self.dim + 1 :]
        return logit if same_rows and same_row and source.at(index) == logit else term

    def _factors(self, load: Load, product: Product, key: Axis) -> _Factors | None:
        formulas = [self.lifter.opaque(x, product.node).to(example(product.node).dtype) for x in product.operands]
        sizes = {f.shape[labels.index(product.summed)] for f, labels in zip(formulas, product.labels, strict=True)}
        feature = Axis("d", max(sizes, key=lambda size: size != 1))
        position = dict(zip(product.out, load.indices, strict=True)) | {product.summed: feature.value}
        terms = [f.at([position[x] for x in labels]) for f, labels in zip(formulas, product.labels, strict=True)]
        side = 0 if key in axes_in(terms[0]) else 1
        if key in axes_in(terms[1 - side]):
            raise Declined("Both factors of the scores differ from key to key.")
        if surroundings.is_weight_matrix(example(product.operands[side])):
            return None
        return _Factors(product, load, terms[1 - side], terms[side], feature)

    def _scores(self, logit: Term, load: Load, product: Product, key: Axis) -> Scores:
        if not example(product.node).is_floating_point():
            raise Declined("The first product is of integers.")
        start = Scores(example(product.node).dtype, scale=product.alpha)
        if product.added is not None:
            added: Formula = self.lifter.read(product.added, product.node).to(start.dtype)
            start = start.masked(
                start.mask.plus(pointwise.arithmetic(aten.mul.Tensor, added.at(load.indices), product.beta))
            )
        scores = Peeler(load, start, self.lifter.number, example(self.softmax).requires_grad).peel(logit)
        scores.check(key)
        return scores

    def _column_of_sink(self, index: Index, key: Axis) -> sympy.Expr | None:
        """The one column of the softmax, first or last, whose weight goes to no value."""
        offset, extra = (sympy.expand(x) for x in (index[self.dim] - key.value, self.logits.shape[self.dim] - key.size))
        if axes_in(offset) or any(key in axes_in(i) for i in with_item(index, self.dim, sympy.S.Zero)):
            weights = math.prod(self.logits.shape)
            if (
                math.prod(shape_of(example(self.second.node))) == weights
                and _product_after(self.second.node, self.lifter)[1]
            ):
                raise Declined(
                    "The weights are mixed by another product, as in talking heads, before they meet the values."
                )
            raise Declined("The softmax is not over the keys that the second product sums over.")
        if (extra, offset) not in ((0, 0), (1, 0), (1, 1)):
            raise Declined("Only some of the softmax's weights reach the second product.")
        return None if not extra else sympy.S.Zero if offset else key.size

    def _between(self, first: Node, operands: Sequence[Term]) -> frozenset[Node]:
        """The nodes from the first product to the second. Declines if anything else needs one of them."""
        inside, pending = {first, self.second.node}, [first]
        while pending:
            for user in value_readers(pending.pop()):
                if user in inside:
                    continue
                if not is_torch_call(user):
                    raise Declined(surroundings.why_needed_outside(user))
                inside.add(user)
                pending.append(user)
        bases = (self.lifter.index.aliases(x)[0] for node in inside for x in written_by(node))
        if any(base not in inside or base is self.second.node for base in bases):
            raise Declined("The attention weights or scores are also used elsewhere, or returned.")
        modes = self.lifter.index.modes
        if example(self.second.node).requires_grad and not all(modes[node].records_gradients for node in inside):
            raise Declined("Part of the attention runs under no_grad.")
        self._require_made_outside(operands, inside)
        return frozenset(inside)

    def _require_made_outside(self, terms: Sequence[Term], inside: Collection[Node]) -> None:
        origins = (self.lifter.origins[leaf] for term in terms for leaf in leaves_in(term))
        if any(isinstance(origin, Origin) and origin.node in inside for origin in origins):
            raise Declined("The mask or the values depend on the scores.")
