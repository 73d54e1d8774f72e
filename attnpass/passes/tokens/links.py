"""Which dimensions of a node's result go with which of its operands', read from the ATen ops that it runs."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from attnpass import compat
from attnpass.errors import Declined
from attnpass.graph import aten
from attnpass.graph.index import GraphIndex
from attnpass.graph.nodes import example, is_plain, shape_of
from attnpass.passes.tokens.layout import NO_TOKENS, Layout, Mixes, Shape

_RESHAPES = {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze"}
_MOVES = _RESHAPES | {"permute", "transpose", "t", "expand", "slice", "select", "clone", "alias", "detach"}
_MOVES |= {"split", "split_with_sizes", "unbind"}
_ELEMENTWISE = {"_to_copy", "clone", "alias", "detach", "expand", "native_dropout", "bernoulli_", "masked_fill"}
_ELEMENTWISE |= {"empty_like", "zeros_like", "ones_like", "full_like", "gelu", "silu", "hardswish", "softplus", "mish"}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "var", "std", "var_mean", "linalg_vector_norm", "logsumexp", "max", "min"}
_ALONG_DIM = {"slice", "split", "split_with_sizes", "cat", "_softmax", "_log_softmax", "cumsum", "glu"}
_NORMS = {"native_layer_norm", "_fused_rms_norm"}
_PRODUCTS = {"mm": (0, 1), "addmm": (1, 2), "bmm": (0, 1), "baddbmm": (1, 2)}


@dataclass(frozen=True)
class _Link:
    """From one result of a step to one operand. Without `dims` it is a reshape."""

    operand: int
    operand_shape: Shape
    shape: Shape
    dims: dict[int, int] | None  # a dimension that is missing does not exist in the operand

    def to_operand(self, layout: Layout) -> Layout:
        if (dims := self.dims) is None:
            return layout.reshaped(self.shape, self.operand_shape)
        return Layout(*(run._replace(dim=dims[run.dim]) if run and run.dim in dims else None for run in layout))

    def to_result(self, layout: Layout) -> Layout:
        if self.dims is None:
            return layout.reshaped(self.operand_shape, self.shape)
        back = {theirs: ours for ours, theirs in self.dims.items()}
        if any(run is not None and run.dim not in back for run in layout):
            raise Mixes
        return Layout(*(run and run._replace(dim=back[run.dim]) for run in layout))


@dataclass(frozen=True)
class _Step:
    result: int
    links: list[_Link]
    mixed: frozenset[int]  # the result's dimensions along which it reads other positions


@dataclass(frozen=True)
class Links:
    """Tensors go by number. The node's own tensor operands come first."""

    steps: list[_Step]
    results: list[int]
    names: frozenset[str]
    products: sympy.Expr  # multiplications in matrix products

    @property
    def only_moves(self) -> bool:
        return self.names <= _MOVES

    @property
    def only_reshapes(self) -> bool:
        return self.names <= _RESHAPES | {"clone", "alias"}

    def operand_layouts(self, layout: Layout, count: int) -> list[Layout | None]:
        """What each row of the results reads, if they have this layout. None for an operand that is not read."""
        known = dict.fromkeys(self.results, layout)
        for step in reversed(self.steps):
            if (ours := known.get(step.result)) is None:
                continue
            if any(run is not None and run.dim in step.mixed for run in ours):
                raise Mixes
            for link in step.links:
                if known.setdefault(link.operand, theirs := link.to_operand(ours)) != theirs:
                    raise Mixes
        return [known.get(position) for position in range(count)]

    def result_layout(self, position: int, layout: Layout) -> Layout:
        known = {position: layout}
        for step in self.steps:
            for link in (link for link in step.links if link.operand in known):
                known[step.result] = link.to_result(known[link.operand])
        found = {known.get(result, NO_TOKENS) for result in self.results}
        if len(found) != 1 or NO_TOKENS in found:
            raise Mixes
        return found.pop()


def tensor_operands(node: Node) -> list[Node]:
    return [x for x in node.all_input_nodes if isinstance(example(x), Tensor)]


def results_of(node: Node) -> list[Tensor]:
    """One tensor, or those of a `split`. Empty for any other value."""
    values = compat.tree_leaves(example(node))
    return values if all(is_plain(x) and not compat.depends_on_data(x) for x in values) else []


class LinkCache:
    """Layers repeat the same calls, and tracing is what takes the time."""

    def __init__(self, index: GraphIndex) -> None:
        self._index = index
        self._by_node: dict[Node, Links | None] = {}
        self._by_call: dict[Hashable, Links | None] = {}

    def of(self, node: Node) -> Links | None:
        if node not in self._by_node:
            operands = tensor_operands(node)
            if operands and results_of(node) and all(map(results_of, operands)):
                arguments = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: _outline(x, operands))
                call = node.target, repr(arguments), repr(self._index.modes[node].autocast)
                if call not in self._by_call:
                    self._by_call[call] = self._traced(node, operands)
                self._by_node[node] = self._by_call[call]
            else:
                self._by_node[node] = None
        return self._by_node[node]

    def _traced(self, node: Node, operands: list[Node]) -> Links | None:
        try:
            with self._index.modes[node].autocasting():
                trace = aten.trace(node, example(operands[0]).fake_mode, _reads_no_values, {})
        except Declined:
            return None
        numbers = {id(trace.inputs[x]): position for position, x in enumerate(operands)}

        def number(tensor: Tensor) -> int:
            return numbers.setdefault(id(tensor), len(numbers))

        steps = [_step(step, out, number) for step in trace.steps for out in _tensors(step.out)]
        products = sum(map(_multiplications, trace.steps), sympy.S.Zero)
        return Links(steps, list(map(number, _tensors(trace.out))), frozenset(map(_name, trace.steps)), products)


def _outline(node: Node, operands: list[Node]) -> Any:
    value = example(node)
    if isinstance(value, Tensor):
        return operands.index(node), value.shape, value.stride(), value.dtype, value.device
    return value


def _reads_no_values(op: compat.OpOverload) -> bool:
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
    return op.namespace == "aten" and (op is torch.ops.aten.index.Tensor or tags.isdisjoint(op.tags))


def _name(step: aten.Step) -> str:
    return str(step.op.overloadpacket.__name__)


def _tensors(nested: Any) -> list[Tensor]:
    return [x for x in compat.tree_leaves(nested) if isinstance(x, Tensor)]


def _multiplications(step: aten.Step) -> sympy.Expr:
    if _name(step) not in _PRODUCTS:
        return sympy.S.Zero
    return math.prod(shape_of(step.out)) * shape_of(step.args[_PRODUCTS[_name(step)][0]])[-1]


def _step(step: aten.Step, out: Tensor, number: Callable[[Tensor], int]) -> _Step:
    operands, mixed = _operands(step, out)
    links = [_Link(number(x), shape_of(x), shape_of(out), dims) for x, dims in operands]
    return _Step(number(out), links, frozenset(mixed))


def _broadcast(operand: Tensor, out: Tensor) -> dict[int, int]:
    shift, sizes = out.dim() - operand.dim(), shape_of(out)
    return {
        dim + shift: dim
        for dim, size in enumerate(shape_of(operand))
        if dim + shift >= 0 and size == sizes[dim + shift]
    }


def _without(rank: int, dropped: Iterable[int]) -> dict[int, int]:
    return dict(enumerate(sorted(set(range(rank)) - {dim % rank for dim in dropped})))


def _operands(step: aten.Step, out: Tensor) -> tuple[Sequence[tuple[Tensor, dict[int, int] | None]], Iterable[int]]:
    """Each tensor operand with its dimensions, and the mixed dimensions. An op with no rule mixes all."""
    name, tensors, rank = _name(step), _tensors((step.args, step.kwargs)), out.dim()
    call, same = compat.named_arguments(step.op, step.args, step.kwargs), dict(enumerate(range(rank)))
    first, others = tensors[0] if tensors else out, [(x, dict[int, int]()) for x in tensors[1:]]
    dim = call.get("dim")
    if not tensors or not rank:
        return [(x, {}) for x in tensors], range(rank)
    if name in _RESHAPES and first.dtype == out.dtype:
        return [(first, None)], ()
    if name.rstrip("_") in _ELEMENTWISE or name in _ELEMENTWISE or torch.Tag.pointwise in step.op.tags:
        return [(x, _broadcast(x, out)) for x in tensors], ()
    if name == "permute":
        return [(first, {ours: theirs % rank for ours, theirs in enumerate(call["dims"])})], ()
    if name in ("transpose", "t"):
        a, b = call.get("dim0", 0) % rank, call.get("dim1", -1) % rank
        return [(first, same | {a: b, b: a})], ()
    if name in ("select", "unbind"):
        return [(first, _without(first.dim(), [dim or 0]))], ()
    if name == "stack":
        dims = {ours: theirs for theirs, ours in _without(rank, [dim or 0]).items()}
        return [(x, dims) for x in tensors], [(dim or 0) % rank]
    if name in _ALONG_DIM:
        pieces = [x for x in tensors if 0 not in shape_of(x)]  # a cache starts as an empty piece
        is_whole = name in ("slice", "cat") and [shape_of(x) for x in pieces] == [shape_of(out)]
        return [(x, same) for x in pieces], () if is_whole else [(dim or 0) % rank]
    if name in _REDUCTIONS and dim is not None and dim != []:
        reduced = [x % first.dim() for x in ([dim] if isinstance(dim, int) else dim)]
        return ([(first, same)], reduced) if rank == first.dim() else ([(first, _without(first.dim(), reduced))], ())
    if name in _NORMS and rank == first.dim():
        return [(first, same), *others], range(rank - len(call["normalized_shape"]), rank)
    if name in _PRODUCTS:
        left, right = (step.args[position] for position in _PRODUCTS[name])
        factors = [(x, {d: d for d in same if d != summed}) for x, summed in ((left, rank - 1), (right, rank - 2))]
        return [*factors, *((x, _broadcast(x, out)) for x in tensors[:-2])], ()
    if name == "embedding" and not call.get("scale_grad_by_freq") and not call.get("sparse"):
        return [(first, {}), (tensors[1], _without(rank, [-1]))], [rank - 1]
    return [(x, {}) for x in tensors], range(rank)
