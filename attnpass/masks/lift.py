"""Lifts the tensors of a Dynamo graph into formulas. What it does not understand becomes a leaf."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from attnpass import compat
from attnpass.errors import Declined
from attnpass.graph import aten
from attnpass.graph.builder import Builder
from attnpass.graph.index import GraphIndex
from attnpass.graph.nodes import example, is_plain, name_of, shape_of, written_by
from attnpass.masks import algebra as alg
from attnpass.masks import pointwise, rules
from attnpass.masks.bounds import HIGHEST, LARGEST_SIZE, LOWEST, bounds, fits
from attnpass.masks.formula import Formula, Index
from attnpass.masks.terms import Axis, Const, Leaf, Op, Select, Term, float_dtype, leaves_in, weight

# Past these budgets a tensor is a leaf, which bounds both compile time and Python's stack.
MAX_TERM_SIZE, MAX_DEPTH = 400, 40
_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


@dataclass(frozen=True)
class Origin:
    """A leaf is the value of `node` between two writes to its memory."""

    node: Node
    after: Node | None = None
    until: Node | None = None


@dataclass(frozen=True)
class Recipe:
    """A leaf that is not in the graph yet, and is computed from other leaves if a kernel needs it."""

    inputs: tuple[Leaf, ...]
    make: Callable[..., Node]  # (Builder, *nodes of the inputs)


def _functional(op: compat.OpOverload) -> compat.OpOverload | None:
    """The op itself, or its out-of-place twin."""
    name, overload = op.__name__.split(".")
    if not name.endswith("_") or name.endswith("__"):
        return None if "out" in overload else op
    twin: compat.OpOverload | None = getattr(getattr(torch.ops.aten, name[:-1], None), overload, None)
    return twin


def _knows(op: compat.OpOverload) -> bool:
    twin = _functional(op) if op.namespace == "aten" and torch.Tag.inplace_view not in op.tags else None
    return twin is not None and (twin.overloadpacket.__name__ in rules.RULES or rules.is_elementwise(twin))


class Lifter:
    def __init__(self, index: GraphIndex, stop_at: Callable[[Node], bool] = lambda _: False) -> None:
        self.index = index
        self.origins: dict[Leaf, Origin | Recipe] = {}
        self.understood: set[Node] = set()
        self._stop_at = stop_at
        self._formulas: dict[tuple[Node, Node | None], Formula] = {}
        self._meanings: dict[Hashable, Leaf] = {}
        self._traces: dict[Node, aten.Trace] = {}
        self._depths: dict[Formula, int] = {}
        self._stack: list[int] = []  # for each node being lifted, the depth of its deepest operand
        self._is_mod = False
        values = (example(node) for node in index.nodes)
        self._fake_mode = next((value.fake_mode for value in values if isinstance(value, compat.FakeTensor)), None)

    def stopping_at(self, stop_at: Callable[[Node], bool]) -> "Lifter":
        """A lifter over the same leaves that also takes the given nodes as they are."""
        other = Lifter.__new__(Lifter)
        other.__dict__.update(self.__dict__, _stop_at=stop_at, _formulas={}, _stack=[])
        return other

    def read(self, node: Node, reader: Node) -> Formula:
        """The tensor `node` as `reader` sees it, after the in-place writes before that."""
        written, _ = self.index.writers_around(node, reader)
        if (node, written) not in self._formulas:
            self._stack.append(0)
            try:
                formula = self._lift(node, reader, written)
                self._depths[formula] = self._stack[-1] + 1
            except Declined:
                if self._is_mod:
                    raise
                formula = Formula.of_leaf(self.leaf(node, reader))
            finally:
                self._stack.pop()
            if self.index.writers(node) and self.index.aliases(node)[0] is node:
                depth, formula = self._depths.get(formula, 0), formula.as_base()
                self._depths[formula] = depth
            self._formulas[node, written] = formula
        formula = self._formulas[node, written]
        if self._stack:
            self._stack[-1] = max(self._stack[-1], self._depths.get(formula, 0))
        return formula

    def understands(self, node: Node) -> bool:
        """Whether the node's result, or the write that it makes, can be lifted."""
        with contextlib.suppress(Declined):
            self.read((written_by(node) or [node])[0], self.index.nodes[self.index.position[node] + 1])
        return node in self.understood

    def number(self, leaf: Leaf) -> torch.SymFloat:
        origin = self.origins[leaf]
        assert isinstance(origin, Origin)
        number: torch.SymFloat = example(origin.node)
        return number

    def leaf(self, node: Node, reader: Node) -> Leaf:
        """The tensor or symbolic float `node` as `reader` sees it, without looking at how it was made."""
        value = example(node)
        if isinstance(value, torch.SymFloat) and not self._is_mod:
            leaf = Leaf(node.name, None, ())
            self.origins[leaf] = Origin(node)
            return leaf
        if not is_plain(value) or value.dtype not in _DTYPES:
            raise Declined(f"{node.name} is not a plain tensor of a supported dtype.")
        after, until = self.index.writers_around(node, reader)
        if any(self.index.position[writer] >= self.index.position[reader] for writer in self.index.reshapers(node)):
            raise Declined(f"{node.name} is later reshaped in place, so its shape here is not on record.")
        leaf = Leaf(f"{node.name}@{after.name}" if after else node.name, value.dtype, shape_of(value))
        self.origins[leaf] = Origin(node, after, until)
        return leaf

    def opaque(self, node: Node, reader: Node) -> Formula:
        return Formula.of_leaf(self.leaf(node, reader))

    def leaf_for(self, meaning: Hashable, dtype: torch.dtype, shape: tuple[sympy.Expr, ...]) -> Leaf:
        """A leaf to derive. Equal meanings get the same one, and so share its nodes."""
        return self._meanings.setdefault(meaning, Leaf(f"<derived {len(self._meanings)}>", dtype, shape))

    def derived(self, leaf: Leaf, inputs: Iterable[Leaf], make: Callable[..., Node]) -> Formula:
        self.origins[leaf] = Recipe(tuple(inputs), make)
        return Formula.of_leaf(leaf)

    def node_of(self, leaf: Leaf, builder: Builder) -> Node:
        """The node that holds the leaf's value where `builder` is adding nodes."""
        origin = self.origins[leaf]
        if isinstance(origin, Recipe):
            inputs = tuple(self.node_of(source, builder) for source in origin.inputs)
            return builder.shared((leaf, inputs), lambda: origin.make(builder, *inputs))
        position = self.index.position.__getitem__
        # Backward may read a leaf too, long after the site.
        if origin.until and (position(origin.until) < position(builder.anchor) or builder.differentiable):
            since = max(origin.node, origin.after or origin.node, key=position)
            return builder.copy_before(origin.node, min(origin.until, builder.anchor, key=position), since)
        if origin.after is None:
            return origin.node
        # A node of its own, so that nothing made from the tensor before the write is taken for this value.
        return builder.shared(leaf, lambda: builder.call(torch.ops.aten.alias.default, origin.node))

    def needs_gradient(self, term: Term | None) -> bool:
        origins = (self.origins[leaf] for leaf in ([] if term is None else leaves_in(_without_detached(term))))
        return any(isinstance(x, Origin) and getattr(example(x.node), "requires_grad", False) for x in origins)

    def producers(self, node: Node) -> frozenset[Node]:
        """The lifted nodes that `node` was made by."""
        found: set[Node] = set()
        pending = [node]
        while pending:
            current = pending.pop()
            if current in self.understood and current not in found:
                found.add(current)
                pending += current.all_input_nodes + self.index.writers(current)
        return frozenset(found)

    def call_mod(self, body: GraphModule, arguments: Iterable[Any]) -> Formula:
        """Lift a flex_attention mod. Its nodes do not exist outside it, so none of them can be a leaf."""
        inner = Lifter(GraphIndex(body))
        inner._is_mod = True
        for placeholder, argument in zip(body.graph.find_nodes(op="placeholder"), arguments, strict=True):
            if isinstance(argument, Formula):
                inner._formulas[placeholder, None] = argument
        output = body.graph.output_node()
        (result,) = compat.tree_leaves(output.args)
        if not isinstance(result, Node):
            raise Declined("The mod does not return a tensor.")
        return inner.read(result, output)

    def _lift(self, node: Node, reader: Node, written: Node | None) -> Formula:
        value = example(node)
        if (
            not isinstance(value, torch.Tensor)
            or not is_plain(compat.untransformed(value))
            or self.index.reshapers(node)
        ):
            raise Declined(f"{node.name} is not a plain tensor.")
        if self._stop_at(node) or 0 in shape_of(value):
            raise Declined(f"{node.name} is taken as it is.")
        if len(self._stack) > MAX_DEPTH:
            raise Declined("The computation is too long to analyse.")
        if self.index.aliases(node)[0] is not node:
            # A view shows what its base holds now, not what it held when the view was taken.
            operands = written_by(node)
            same = len(operands) == 1 and example(operands[0]) is value
            formula = self.read(operands[0], reader) if same else self._evaluate(node, reader)
        elif written is not None:
            formula = self._follow_write(node, written)
        else:
            formula = self._evaluate(node, node)
        # Mods are traced with int32 indices and the query's dtype, but eager gives them int64 and float32.
        if len(formula.shape) != value.dim() or (formula.dtype != value.dtype and not self._is_mod):
            raise Declined(f"{node.name} did not repeat with the rank and dtype on record.")
        if self._stack[-1] >= MAX_DEPTH or _weight(formula) > MAX_TERM_SIZE:
            raise Declined("The computation is too long to analyse.")
        self.understood.add(node if written is None or self.index.aliases(node)[0] is not node else written)
        return formula

    def _dtype(self, tensor: torch.Tensor) -> torch.dtype:
        if tensor.dtype not in _DTYPES:
            raise Declined(f"{tensor.dtype} is not supported in masks.")
        return tensor.dtype

    def _evaluate(self, node: Node, reader: Node) -> Formula:
        if name_of(node) in ("_add_batch_dim", "_remove_batch_dim"):
            return self._cross_vmap(node, reader)
        trace, values = self._run(node, reader, example(node))
        if any(_functional(step.op) is not step.op for step in trace.steps) or id(trace.out) not in values:
            raise Declined(f"{name_of(node)} writes in place, or gives no single tensor.")
        return values[id(trace.out)]

    def _follow_write(self, base: Node, writer: Node) -> Formula:
        """What `base` holds once `writer` has written to some view of it."""
        if example(base).requires_grad and not self.index.modes[writer].records_gradients:
            raise Declined("A write under no_grad changes the value and not its gradient.")
        before = self.read(base, writer)
        trace, values = self._run(writer, writer, example(writer) if example(writer) is not None else example(base))
        writes = [step for step in trace.steps if _functional(step.op) is not step.op]
        if len(writes) != 1 or writes[0] is not trace.steps[-1] or len(written_by(writer)) != 1:
            raise Declined(f"{name_of(writer)} is not a single write.")
        after = values[id(writes[0].out)]
        locate = after.locate
        if locate is None or example(base).requires_grad != example(written_by(writer)[0]).requires_grad:
            raise Declined(f"{name_of(writer)} writes through a view that is not understood.")

        def element(index: Index) -> Term:
            inside, inner = locate(index)
            return alg.where(inside, after.near(inner), before.at(index))

        return Formula(before.shape, before.dtype, element)

    def _run(self, node: Node, reader: Node, result: Any) -> tuple[aten.Trace, dict[int, Formula]]:
        """Apply the rules to the node's ATen ops. Returns the formulas by the identity of their fake tensors."""
        if node not in self._traces:
            assert self._fake_mode is not None
            tensors = [x for x in node.all_input_nodes if self._is_mod and isinstance(example(x), torch.Tensor)]
            dtypes = {x: self.read(x, reader).dtype for x in tensors}
            with self.index.modes[node].autocasting():
                self._traces[node] = aten.trace(node, self._fake_mode, _knows, dtypes)
        trace = self._traces[node]
        values, passes_gradient = {}, result.requires_grad and self.index.modes[node].records_gradients
        for operand, stand_in in trace.inputs.items():
            formula = self.read(operand, reader)
            if example(operand).requires_grad and not passes_gradient and result.is_floating_point():
                formula = _detached(formula)
            values[id(stand_in)] = formula
        # Checked before the result is simplified, which is what takes the time.
        if sum(map(_weight, values.values())) > 2 * MAX_TERM_SIZE:
            raise Declined("The computation is too long to analyse.")
        floats = {example(x).node.expr: x for x in node.all_input_nodes if isinstance(example(x), torch.SymFloat)}
        for step in trace.steps:
            lifted = functools.partial(self._operand, values=values, floats=floats, step=step)
            args, kwargs = compat.tree_map(lifted, (step.args, step.kwargs))
            values[id(step.out)] = self._apply(step, args, kwargs)
            _guard_against_overflow(values[id(step.out)], compat.tree_leaves((args, kwargs)), step.out)
        return trace, values

    def _apply(self, step: aten.Step, args: Any, kwargs: dict[str, Any]) -> Formula:
        op = _functional(step.op)
        assert op is not None
        out = rules.Result(shape_of(step.out), self._dtype(step.out))
        if (rule := rules.RULES.get(op.overloadpacket.__name__)) is not None:
            formula = rule(out, **compat.named_arguments(op, args, kwargs))
        elif op is step.op:
            formula = rules.elementwise(op, out, args, kwargs)
        else:
            # An in-place op computes in the dtype of its twin, and only then stores the result.
            assert self._fake_mode is not None
            with compat.faking(self._fake_mode):
                computed = rules.Result(out.shape, op(*step.args, **step.kwargs).dtype)
            formula = rules.elementwise(op, computed, args, kwargs).to(out.dtype)
        return formula if op is step.op else _written(args[0], formula)

    def _operand(self, value: Any, values: Mapping[int, Formula], floats: Mapping[Any, Node], step: aten.Step) -> Any:
        if isinstance(value, torch.SymInt):
            return compat.size_expr(value)
        if isinstance(value, torch.SymFloat) and value.node.expr in floats:
            number = floats[value.node.expr]
            if self._is_mod and name_of(number) == "item" and step.op.__name__.endswith(".Tensor"):
                # A float that a mod closes over arrives as a tensor, which serves as well.
                return self.read(number.all_input_nodes[0], number).to(
                    torch.promote_types(step.out.dtype, torch.float32)
                )
            return self.leaf(number, number)
        if isinstance(value, torch.SymFloat | torch.SymBool):
            raise Declined("A symbolic number of this kind is not understood.")
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in values:
            return values[id(value)]
        # torch.tensor(number) makes a real tensor, even among fake ones.
        known = value.constant if isinstance(value, compat.FakeTensor) else value
        if known is None or known.numel() != 1:
            raise Declined("A tensor constant is not understood.")
        with compat.unset_fake_temporarily():
            return Formula.filled(shape_of(known), self._dtype(known), pointwise.constant(known.item(), known.dtype))

    def _cross_vmap(self, node: Node, reader: Node) -> Formula:
        """Inside vmap the mapped dimension is a free axis, named after its level."""
        operand, *numbers = node.args
        assert isinstance(operand, Node)
        source, shape = self.read(operand, reader), shape_of(example(node))
        if name_of(node) == "_add_batch_dim":
            dim, level = example(numbers)
            dim %= len(source.shape)
            mapped = Axis(f"vmap{level}", source.shape[dim])
            return Formula(shape, source.dtype, lambda index: source.at((*index[:dim], mapped, *index[dim:])))
        level, _, dim = example(numbers)
        dim %= len(shape)
        inner = source.axes("inner")
        axes = (*inner[:dim], Axis(f"vmap{level}", shape[dim]), *inner[dim:])
        term = source.at(inner)
        return Formula(shape, source.dtype, lambda index: alg.substitute(term, dict(zip(axes, index, strict=True))))


def _without_detached(term: Term) -> Term:
    """Only the parts through which a gradient flows."""
    if float_dtype(term) is None or (isinstance(term, Op) and term.signature.op is pointwise.DETACH):
        return Const(0, None)
    if isinstance(term, Op | Select):
        return sympy.Tuple(*map(_without_detached, term.args[1:]))
    return getattr(term, "leaf", term)


def _weight(formula: Formula) -> int:
    return weight(formula.at(formula.axes()))


def _guard_against_overflow(result: Formula, operands: list[Any], fake: torch.Tensor) -> None:
    """The algebra takes symbolic integers to be small. A call in which that matters, and is untrue, recompiles."""
    if not any(isinstance(x, Formula) and pointwise.is_integer(x.dtype) for x in (result, *operands)):
        return
    sizes = [x for x in (*operands, *result.shape) if isinstance(x, sympy.Expr)]
    needs = [symbol <= LARGEST_SIZE for size in sizes for symbol in size.free_symbols if symbol.is_positive]
    if result.dtype == torch.int64 and not fits(term := result.at(result.axes()), torch.int64):
        low, high = bounds(term)
        if low.has(sympy.oo, -sympy.oo) or high.has(sympy.oo, -sympy.oo):
            arguments = (x for x in term.free_symbols if type(x) is sympy.Symbol)
            needs += [test for x in arguments for test in (x >= -LARGEST_SIZE, x <= LARGEST_SIZE)]
        else:
            needs += [low >= LOWEST, high <= HIGHEST]
    if not all(compat.guard(need, fake) for need in needs):
        raise Declined("An integer may overflow.")


def _written(target: Formula, value: Formula) -> Formula:
    return Formula(target.shape, target.dtype, value.at, target.locate)


def _detached(formula: Formula) -> Formula:
    return Formula(
        formula.shape, formula.dtype, lambda index: pointwise.detached(formula.at(index), formula.dtype), formula.locate
    )
