"""Writes terms as the body of a FlexAttention mod, which computes one element from its four indices."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from attnpass import compat
from attnpass.compat.flex import indexing_as_in_mods
from attnpass.errors import Declined
from attnpass.graph import operators
from attnpass.graph.builder import Builder
from attnpass.graph.index import GraphIndex
from attnpass.graph.nodes import example
from attnpass.graph.operators import SNAPSHOT
from attnpass.masks import algebra, pointwise
from attnpass.masks.bounds import fits
from attnpass.masks.emit import Axes, Emitter
from attnpass.masks.terms import Axis, Leaf, Load, Op, Term, axes_in, is_size, symbols_in
from attnpass.site import Site

# What Inductor can generate inside a kernel. For other ops it calls ATen, which a mod cannot.
_INLINE = """
    _to_copy abs add atan bitwise_and bitwise_not bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift ceil
    clamp_max clamp_min cos detach div eq erf exp exp2 expm1 floor floor_divide fmod ge gt isinf isnan le log log10
    log1p log2 logical_and logical_not logical_or logical_xor lt maximum minimum mul ne neg pow reciprocal relu
    remainder round rsqrt rsub sigmoid sign sin sqrt sub tanh trunc __lshift__ __rshift__
"""

# In some releases unfused FlexAttention gives a capture a gradient only if it requires one during backward.
# What a compiled forward has saved does not, so this copy says so itself.
_LEARNED = operators.opaque(
    "learned_copy(Tensor tensor) -> Tensor",
    lambda x: x.new_empty(x.shape).copy_(x.detach()).requires_grad_(),
    lambda x: x.new_empty(x.shape),
)
operators.set_gradient(_LEARNED, lambda context, grad: grad)


def check_inline(term: Term, site: Site) -> None:
    for op in term.atoms(Op):
        if {site.axes.query, site.axes.key} <= axes_in(op) and op.signature.name not in _INLINE.split():
            raise Declined(f"The mask applies {op.signature.name} to query and key, which a mod cannot inline.")


def _learned(node: Node, emitter: Emitter) -> Node:
    return emitter.call(_LEARNED, emitter.builder.cast(node, torch.promote_types(example(node).dtype, torch.float32)))


class Mod(Emitter):
    """Only what depends on both the query and the key is computed here. The rest is computed once, outside, into
    tensors of linear size that the mod captures. So are symbolic sizes, which not every flex kernel can capture.
    """

    def __init__(self, site: Site, outer: Emitter, takes_score: bool) -> None:
        self._site, self._outer, self._takes_score = site, outer, takes_score
        self.captures: list[Node] = []
        graph = Graph()
        self._inputs = [graph.placeholder(name) for name in ["score"] * takes_score + list("bhqk")]
        with compat.faking(outer.builder.fake_mode):
            for node in self._inputs:
                dtype = site.problem.dtype if node.target == "score" else torch.int32
                node.meta["example_value"] = torch.empty((), dtype=dtype, device=outer.builder.device)
        self._output = graph.output(None)
        self.module = GraphModule(torch.nn.Module(), graph)
        super().__init__(outer.lifter, Builder(GraphIndex(self.module)))

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with self.builder.editing(self._output, self._site.result, self._takes_score and self._site.differentiable):
            yield

    def score(self) -> Node:
        """It is traced in the dtype of Q, but every kernel passes float32."""
        return self.call("to", self._inputs[0], torch.float32)

    def element(self, term: Term) -> Node:
        return self.tensor(term, ())

    def returning(self, result: Node) -> Node:
        """Finish the body. Returns the node that names it in the outer graph."""
        self._output.args = (result,)
        self.module.recompile()
        return self._outer.builder.subgraph("score_mod" if self._takes_score else "mask_mod", self.module)

    def look_up(self, node: Node, indices: Sequence[Term]) -> Node:
        """An element of a tensor of the outer graph."""
        outer, dtype = self._outer, example(node).dtype
        if example(node).requires_grad and self.builder.differentiable:
            # Backward can scatter into a captured tensor only once, so each look-up has a copy of its own.
            # It sums in the copy's dtype, and 16 bits would lose most of so many terms.
            key = _LEARNED, node, len(self.captures)
            node = outer.builder.shared(key, functools.partial(_learned, node, outer))
        else:
            node = outer.call("detach", node) if example(node).requires_grad else node
            if not outer.lifter.index.is_input(node):  # Inductor's flex kernels fail on some computed tensors
                node = outer.builder.shared((SNAPSHOT, node), functools.partial(outer.call, SNAPSHOT, node))
        with self.builder.graph.inserting_after(self._inputs[-1]):
            captured = self.builder.graph.placeholder(f"captured_{len(self.captures)}")
        captured.meta["example_value"] = example(node)
        self._inputs.append(captured)
        self.captures.append(node)
        positions = tuple(map(self.element, indices))
        with indexing_as_in_mods():
            return self.builder.cast(self.call(operator.getitem, captured, positions), dtype)

    def tensor(self, term: Term, axes: Axes) -> Node:
        passes_gradient = not (
            algebra.is_test(term) or (isinstance(term, Op) and term.signature.op is pointwise.DETACH)
        )
        before = self.builder.differentiable
        self.builder.differentiable &= passes_gradient
        try:
            return self.builder.shared((term, self.builder.differentiable), lambda: self._compute(term, ()))
        finally:
            self.builder.differentiable = before

    def _compute(self, term: Term, axes: Axes) -> Node:
        site_axes = self._site.axes
        if isinstance(term, Axis):
            # Inductor's Triton kernel passes int32, and the others int64.
            return self.call("to", self._inputs[self._takes_score + site_axes.index(term)], torch.int32)
        is_mixed = {site_axes.query, site_axes.key} <= axes_in(term)
        if not is_mixed and not pointwise.is_constant(term) and symbols_in(term) != axes_in(term):
            return self._hoisted(term)
        if isinstance(term, sympy.Add | sympy.Mul | sympy.Pow) and not fits(term, torch.int32):
            function = {sympy.Add: operator.add, sympy.Mul: operator.mul, sympy.Pow: operator.pow}[type(term)]
            parts = (self.builder.cast(self.element(part), torch.int64) for part in term.args)
            return functools.reduce(functools.partial(self.call, function), parts)
        return super()._compute(term, axes)

    def _hoisted(self, term: Term) -> Node:
        outer = self._outer
        axes = tuple(axis for axis in self._site.axes if axis in axes_in(term)) or (self._site.axes.head,)
        if isinstance(term, Leaf):
            one = outer.call(torch.ones, (1,), dtype=torch.float32, device=outer.builder.device)
            node = outer.call(torch.mul, one, outer.number(term))
        else:
            node = outer.tensor(term, axes)
        return self.look_up(outer.builder.expand(node, [axis.size for axis in axes]), axes)

    def load(self, load: Load, axes: Axes) -> Node:
        """A table is read in place, in its own dtype."""
        outer, dims = self._outer, list(enumerate(zip(load.indices, load.leaf.shape, strict=True)))
        varying = {dim: Axis(f"dim{dim}", size) for dim, (index, size) in dims if axes_in(index)}
        whole = Load(load.leaf, *(varying.get(dim, index) for dim, (index, _) in dims))
        key = Mod, whole, outer.lifter.node_of(load.leaf, outer.builder), outer.builder.differentiable
        table = outer.builder.shared(key, lambda: outer.load(whole, tuple(varying.values())))
        return self.look_up(table, [load.indices[dim] for dim in varying])

    def _operand(self, term: Term, axes: Axes) -> Any:
        return int(term) if isinstance(term, sympy.Integer) and fits(term, torch.int32) else self.element(term)

    def _op(self, term: Op, axes: Axes) -> Node:
        signature = term.signature
        pairs = list(zip(term.operands, signature.operands, strict=True))
        if all(dtype is not None or pointwise.is_constant(operand) for operand, dtype in pairs):
            return super()._op(term, axes)
        # A number that changes between calls is a tensor here, which needs another overload.
        computed_in = next(dtype for _, dtype in pairs if dtype is not None)
        operands = []
        for operand, dtype in pairs:
            stays_integer = is_size(operand) and pointwise.is_integer(computed_in)
            dtype = dtype or (computed_in if stays_integer else torch.float32)
            operands.append(self.builder.cast(self.element(operand), dtype))
        result = self.call(signature.op.overloadpacket, *operands, **dict(signature.keywords))
        return self.builder.cast(result, signature.result)
