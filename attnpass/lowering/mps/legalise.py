"""Rewrites a decomposed mod body into the ops that the Metal generator translates rightly."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from attnpass import compat
from attnpass.compat import mps as compat_mps
from attnpass.errors import Declined
from attnpass.lowering.mps import arithmetic, elements, rules, scalars, wide
from attnpass.lowering.mps.arithmetic import Value, cast, kind_of_dtype
from attnpass.lowering.mps.captures import DTYPES, SYMBOLIC_LIMIT, Capture, Captures, Numbers
from attnpass.lowering.mps.elements import REDUCTIONS, VIEWS, Element, Elements, Index, Result
from attnpass.lowering.mps.scalars import Code, Scalar

# Each with the position of the value among its arguments.
_CASTS = {"convert_element_type": 0, "_to_copy": 0, "to": 0, "copy": 1}
_FILLS = {"full": 1, "full_like": 1, "scalar_tensor": 0}
# Arithmetic on symbolic integers, by its key in RULES.
_OPERATORS: dict[Any, str] = {
    **{getattr(operator, name): name for name in ("add", "sub", "mul", "neg", "abs", "pow", *rules.COMPARISONS)},
    operator.truediv: "div",
    operator.floordiv: "floor_divide",
    operator.mod: "remainder",
    operator.and_: "bitwise_and",
    operator.or_: "bitwise_or",
    torch.sym_max: "maximum",
    torch.sym_min: "minimum",
}
_HALVES = (torch.float16, torch.bfloat16)
_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float32}
_SYMBOLIC_KINDS = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}


@dataclass(frozen=True)
class Legal:
    body: GraphModule
    captures: tuple[Capture, ...]
    rewrites: tuple[str, ...]


def legalise(body: GraphModule, sizes: Sequence[Any], captures: Sequence[Any], numbers: Numbers) -> Legal:
    """`sizes` are those of batch, head, query and key, and `captures` are fake values. Raises Declined."""
    return _Legaliser(body, sizes, captures, numbers).run()


class _Legaliser:
    def __init__(self, body: GraphModule, sizes: Sequence[Any], captures: Sequence[Any], numbers: Numbers) -> None:
        self.body, self.numbers = body, numbers
        self.values: dict[Node, Elements] = {}
        self.inexact: dict[Node, str] = {}  # floats that differ from eager's in their last bits, and why
        placeholders = body.graph.find_nodes(op="placeholder")
        fixed = placeholders[: len(placeholders) - len(captures)]
        self.code = code = Code(fixed[-1].meta["val"].device)
        copies = {node: code.graph.node_copy(node) for node in fixed}
        self.captures = Captures(code, numbers, copies[fixed[-1]])
        # Eager gives a mod a float32 score and int64 indices, whatever they were traced as.
        self.from_score = set(fixed[:-4])
        for node in self.from_score:
            self._know(node, torch.float32, Scalar(code, code.converted(copies[node], float), float))
        for node, size in zip(fixed[-4:], sizes, strict=True):
            self._know(node, torch.int64, scalars.integer(code, copies[node], 0, self._largest(size) - 1))
        self.captured = dict(zip(placeholders[len(fixed) :], enumerate(captures), strict=True))

    def _know(self, node: Node, dtype: torch.dtype, value: Value) -> None:
        self.values[node] = Elements((), dtype, lambda _: value)

    def _largest(self, size: Any) -> int:
        if compat.size_expr(size).is_Integer and size < wide.NARROW:
            return max(int(size), 1)
        if not self.numbers.is_small(size):
            raise Declined("The sequence is too long for the shader's float32 indices.")
        return SYMBOLIC_LIMIT

    def run(self) -> Legal:
        (result,) = compat.tree_leaves(self.body.graph.output_node().args)
        is_score_mod = bool(self.from_score)
        for node in _needed_for(self.body):
            if node not in self.values:
                self.values[node] = value = self._translate(node)
                if node not in self.captured and not value.shape and isinstance(node.meta.get("val"), torch.Tensor):
                    value.at(())  # now, or a long chain of ops would exhaust the stack
        if isinstance(result, Node):
            if any(size != 1 for size in self.values[result].shape):
                raise Declined("It does not return one value.")
            result = self.values[result].at([0] * len(self.values[result].shape))
        graph = self.code.graph
        graph.output(self.code.node(cast(result, torch.float32 if is_score_mod else torch.bool)))
        graph.eliminate_dead_code()
        used = {capture: node for capture, node in self.captures.placeholders.items() if node.users}
        for node in set(self.captures.placeholders.values()) - set(used.values()):
            graph.erase_node(node)
        return Legal(GraphModule({}, graph), tuple(used), tuple(self.code.rewrites))

    def _translate(self, node: Node) -> Elements:
        if node.op == "get_attr":
            return self._constant(operator.attrgetter(str(node.target))(self.body))
        value = self.captured[node][1] if node in self.captured else node.meta.get("val")
        if not isinstance(value, torch.Tensor):
            return self._number(node, value)
        out = Result(tuple(map(self.numbers.static, value.shape)), value.dtype)
        if node in self.captured:
            return Elements.of(out, functools.partial(self.captures.element, *self.captured[node]))
        if not isinstance(node.target, compat.OpOverload) or node.target.namespace not in ("aten", "prims"):
            raise Declined(f"The shader has no {node.target}.")
        name, keywords = rules.name_and_keywords(node.target, node.kwargs)
        out = replace(out, dtype=self._eager_dtype(node, name, out.dtype))
        self._track_rounding(node, name, out)
        return Elements.of(out, self._element(node, name, keywords, out))

    def _element(self, node: Node, name: str, keywords: dict[str, Any], out: Result) -> Element:
        if name in _CASTS or name in _FILLS:
            source = self._operand(node.args[(_CASTS | _FILLS)[name]])
            if name in _FILLS and not isinstance(node.args[_FILLS[name]], Node):
                return lambda _: arithmetic.constant(source.at(()), out.dtype)
            return lambda index: cast(source.at(index), out.dtype)
        if name in rules.RULES or _is_float_function_of_shader(node, out):
            return self._pointwise(node, name, keywords, out)
        if name not in VIEWS and name not in REDUCTIONS:
            raise Declined(f"The shader has no {node.target}, and no exact rule replaces it.")
        if name in REDUCTIONS:
            self.code.note("unroll")
        elif name not in ("index", "alias", "detach", "clone", "lift_fresh", "lift_fresh_copy"):
            self.code.note("scalarise")
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), self._tensor_or_size)
        return (VIEWS | REDUCTIONS)[name](out, *args, **kwargs)

    def _tensor_or_size(self, node: Node) -> Any:
        value = node.meta.get("val")
        return self.numbers.static(value) if isinstance(value, int | torch.SymInt) else self.values[node]

    def _constant(self, tensor: Any) -> Elements:
        if not isinstance(tensor, torch.Tensor):
            raise Declined("It calls a subgraph.")
        known = tensor.constant if isinstance(tensor, compat.FakeTensor) else tensor
        if known is None or known.dtype not in DTYPES or not 0 < known.numel() <= elements.MAX_UNROLLED:
            raise Declined("It holds a tensor constant that cannot be written into the shader.")
        out = Result(tuple(known.shape), known.dtype)
        if out.shape:
            self.code.note("inline_constant")
        with compat.unset_fake_temporarily():
            return Elements.of(out, elements.constant(out, known.flatten().tolist()))

    def _number(self, node: Node, value: Any) -> Elements:
        """A symbolic number. It is read only when a value needs it, and most serve only as sizes."""
        kind = _SYMBOLIC_KINDS.get(type(value), type(value))
        if kind not in _NUMBER_DTYPES:
            raise Declined(f"The shader has no {node.target}, and no exact rule replaces it.")
        out = Result((), _NUMBER_DTYPES[kind])
        if node.target in _OPERATORS:
            return Elements.of(out, self._pointwise(node, _OPERATORS[node.target], {}, out))
        if node in self.captured and kind is int and not compat.size_expr(value).is_Integer:
            return Elements.of(out, lambda _: self.captures.symbolic(*self.captured[node]))
        return Elements.of(out, lambda _: cast(self.numbers.static(value), out.dtype))

    def _eager_dtype(self, node: Node, name: str, traced: torch.dtype) -> torch.dtype:
        if traced not in DTYPES:
            raise Declined(f"It computes in {traced}, which Metal has no type for.")
        if self.from_score.intersection(node.all_input_nodes) and traced.is_floating_point:
            self.from_score.add(node)
            return torch.float32
        inputs = [x for x in node.all_input_nodes if isinstance(x.meta.get("val"), torch.Tensor)]
        inputs = inputs[:1] if name in VIEWS and name != "cat" else inputs
        widened = any(x.meta["val"].dtype == torch.int32 != self.values[x].dtype for x in inputs)
        asked = name in _CASTS or (name in _FILLS and name != "full_like")
        return torch.int64 if traced == torch.int32 and widened and not asked else traced

    def _track_rounding(self, node: Node, name: str, out: Result) -> None:
        """Last bits do not matter to a bias, but they do to a comparison."""
        if node in self.from_score or name in _FILLS:
            return
        reason = next((self.inexact[x] for x in node.all_input_nodes if x in self.inexact), "")
        if reason and (name in rules.STEPWISE or not out.dtype.is_floating_point):
            raise Declined(f"It compares or rounds {reason}.")
        if out.dtype in _HALVES and name not in VIEWS:
            reason = f"a {out.dtype} result, which the shader keeps in float32"
        if reason:
            self.inexact[node] = reason

    def _operand(self, argument: Any) -> Elements:
        if isinstance(argument, Node):
            return self.values[argument]
        return Elements((), _NUMBER_DTYPES.get(type(argument), torch.bool), lambda _: argument)

    def _operand_dtype(self, node: Node, name: str, out: Result) -> torch.dtype:
        if name not in (*rules.COMPARISONS, "isnan", "isinf"):
            return torch.bool if name in rules.LOGICAL else out.dtype

        def stand_in(argument: Any) -> Any:
            operand = self._operand(argument)
            if isinstance(argument, Node) and isinstance(argument.meta.get("val"), torch.Tensor):
                return torch.empty([1] * len(operand.shape), dtype=operand.dtype, device="meta")
            return kind_of_dtype(operand.dtype)(0)

        with compat.unset_fake_temporarily():
            dtype = torch.result_type(stand_in(node.args[0]), stand_in(node.args[-1]))
        if dtype in _HALVES and any(self.values[x].dtype != dtype for x in node.all_input_nodes):
            raise Declined(f"It compares a value that eager has first rounded to {dtype}.")
        return dtype

    def _pointwise(self, node: Node, name: str, keywords: dict[str, Any], out: Result) -> Element:
        if set(keywords) - {"alpha"} or any(isinstance(x, Node) for x in keywords.values()):
            raise Declined(f"No rule replaces {node.target} with these keywords.")
        dtype = self._operand_dtype(node, name, out)
        candidates = [rule for rule in rules.RULES.get(name, ()) if kind_of_dtype(dtype) in rule.kinds]

        def converted(position: int, index: Index) -> Value:
            value = self._operand(node.args[position]).at(index)
            if value is None or (name == "where" and position == 0):
                return value
            # Arithmetic takes a Python number as it is; a comparison first rounds it to the tensor's dtype.
            rounds = name in rules.COMPARISONS and scalars.is_constant(value)
            return arithmetic.constant(value, dtype) if rounds else cast(value, dtype)

        def element(index: Index) -> Value:
            operands = [converted(position, index) for position in range(len(node.args))]
            for rule in candidates:
                if (result := rule.write(*operands, **keywords)) is not None:
                    return cast(self._own_op_or(result, rule, node, dtype, operands), out.dtype)
            if _is_float_function_of_shader(node, out):
                return Scalar(self.code, self._own_op(node, operands), float)
            raise Declined(f"No exact rule replaces {node.target} on these operands.")

        is_small_power = name == "pow" and not isinstance(node.args[1], Node)
        if dtype.is_floating_point and any(rule.approximates for rule in candidates) and not is_small_power:
            self.inexact[node] = f"the result of {name}, which the shader only approximates"
        return element

    def _own_op_or(self, result: Value, rule: rules.Rule, node: Node, dtype: torch.dtype, operands: list[Any]) -> Value:
        """The op itself if the installed generator has it. The rule's result then only supplies the range."""
        op = node.target
        keywords: Any = tuple(node.kwargs.items())
        if not rule.name or scalars.is_constant(result):
            return result
        if (
            rule.repairs
            or arithmetic.needs_limbs(result, *operands)
            or not isinstance(op, compat.OpOverload)
            or not compat_mps.shader_has(op, dtype, len(operands), keywords)
        ):
            self.code.note(rule.name)
            return result
        return replace(result, node=self._own_op(node, operands))

    def _own_op(self, node: Node, operands: list[Value]) -> Node:
        assert isinstance(node.target, compat.OpOverload)
        args = [self.code.node(x) if isinstance(arg, Node) else x for arg, x in zip(node.args, operands, strict=True)]
        return self.code.call(node.target, *args, **node.kwargs)


def _is_float_function_of_shader(node: Node, out: Result) -> bool:
    """Floats need no range, so such an op works without a rule as soon as torch has it."""
    return (
        isinstance(node.target, compat.OpOverload)
        and torch.Tag.pointwise in node.target.tags
        and out.dtype.is_floating_point
        and not node.kwargs
        and compat_mps.shader_has(node.target, torch.float32, len(node.args))
    )


def _needed_for(body: GraphModule) -> list[Node]:
    """The nodes that the result depends on, in order. A write through a view would not be among them."""
    needed = set(body.graph.output_node().all_input_nodes)
    for node in reversed(body.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
        if isinstance(node.target, compat.OpOverload) and compat.mutates(node.target):
            _require_unshared(node.args[0])
    return [node for node in body.graph.nodes if node in needed]


def _require_unshared(written: Any) -> None:
    """Tracing makes later readers use an in-place op's result, but not those that read through a view."""
    if written.op != "call_function" or any(getattr(x.target, "is_view", False) for x in (written, *written.users)):
        raise Declined("It writes in place to a tensor that has views.")
