"""The ops that every version of the Metal generator translates rightly, with the range of each integer result.

The shader holds all numbers in float32. A value here is a Python constant or a Scalar, and the graph that they
build means the same to torch and to the shader as long as no integer passes 2^24.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from attnpass import compat
from attnpass.errors import Declined

aten = torch.ops.aten
EXACT = 1 << 24
MAX_OPS = 4096
_DTYPES = {bool: torch.bool, int: torch.int32, float: torch.float32}


class Code:
    """A body under construction, and the names of the rewrites that went into it."""

    def __init__(self, device: torch.device) -> None:
        self.graph, self.device = Graph(), device
        self.rewrites: dict[str, None] = {}
        self._nodes: dict[str, Node] = {}

    def note(self, rewrite: str) -> None:
        self.rewrites[rewrite] = None

    def call(self, op: compat.OpOverload, *args: Any, **kwargs: Any) -> Node:
        key = repr((op, args, kwargs))  # as text, because 1 == 1.0 == True
        if key not in self._nodes:
            if len(self._nodes) >= MAX_OPS:
                raise Declined(f"It would take more than {MAX_OPS} ops for each score.")
            self._nodes[key] = self.graph.call_function(op, args, kwargs)
        return self._nodes[key]

    def node(self, x: "Narrow") -> Node:
        if isinstance(x, Scalar):
            return x.node
        return self.call(aten.full.default, [], x, dtype=_DTYPES[type(x)], device=self.device)

    def converted(self, node: Node, kind: type) -> Node:
        """The shader ignores this cast, so the value must already be one of that kind."""
        return self.call(torch.ops.prims.convert_element_type.default, node, _DTYPES[kind])


@dataclass(frozen=True)
class Scalar:
    code: Code = field(compare=False)
    node: Node
    kind: type  # bool, int or float
    low: Any = -math.inf
    high: Any = math.inf


Narrow = Any  # a Scalar, or a Python bool, int or float
Bounds = tuple[Any, Any]


def kind_of(x: Any) -> type:
    return getattr(x, "kind", type(x))


def bounds(x: Any) -> Bounds:
    return (x, x) if is_constant(x) else (x.low, x.high)


def is_constant(x: Any) -> bool:
    return isinstance(x, bool | int | float)


def code_of(*values: Any) -> Code:
    return next(x.code for x in values if not is_constant(x))


def integer(code: Code, node: Node, low: int, high: int) -> Narrow:
    assert -EXACT <= low <= high <= EXACT, "the shader would round this integer"
    return low if low == high else Scalar(code, node, int, low, high)


def known_within(x: Narrow, low: int, high: int) -> Narrow:
    return x if is_constant(x) else replace(x, low=max(x.low, low), high=min(x.high, high))


def float32(x: float) -> float:
    with compat.unset_fake_temporarily():
        return torch.tensor(x, dtype=torch.float32, device="cpu").item()


def as_float(x: Narrow) -> Narrow:
    if is_constant(x):
        return float32(x)
    return x if x.kind is float else Scalar(x.code, x.code.converted(x.node, float), float)


def as_integer(x: Narrow, low: int, high: int) -> Narrow:
    """`x` is a boolean or a whole float, and lies in this range."""
    return int(x) if is_constant(x) else integer(x.code, x.code.converted(x.node, int), low, high)


def _binary(packet: Any, a: Narrow, b: Narrow) -> tuple[Code, Node]:
    code = code_of(a, b)
    if is_constant(b):
        return code, code.call(packet.Scalar, code.node(a), b)
    return code, code.call(packet.Tensor, code.node(a), b.node)


def corners(function: Callable[[Any, Any], Any], a: Bounds, b: Bounds) -> Bounds:
    """The range of a function that is monotonic in each operand."""
    values = [function(x, y) for x in a for y in b]
    return min(values), max(values)


def _arithmetic(packet: Any, function: Callable[[Any, Any], Any], a: Narrow, b: Narrow) -> Narrow:
    is_float = float in (kind_of(a), kind_of(b))
    if is_constant(a) and is_constant(b):
        return float32(function(a, b)) if is_float else function(a, b)
    if is_float:
        return Scalar(*_binary(packet, a, b), float)
    return integer(*_binary(packet, a, b), *corners(function, bounds(a), bounds(b)))


def _is(x: Narrow, number: int) -> bool:
    return type(x) is int and x == number


def add(a: Narrow, b: Narrow) -> Narrow:
    return a if _is(b, 0) else b if _is(a, 0) else _arithmetic(aten.add, operator.add, a, b)


def sub(a: Narrow, b: Narrow) -> Narrow:
    return a if _is(b, 0) else _arithmetic(aten.sub, operator.sub, a, b)


def mul(a: Narrow, b: Narrow) -> Narrow:
    return a if _is(b, 1) else b if _is(a, 1) else _arithmetic(aten.mul, operator.mul, a, b)


def div(a: Narrow, b: Narrow) -> Narrow:
    if is_constant(a) and is_constant(b):
        return float32(a / b) if b else a * math.copysign(math.inf, b)
    return Scalar(*_binary(aten.div, a, b), float)


def remainder(a: Narrow, b: Narrow) -> Narrow:
    """With Python's sign. The shader computes `a - b * floor(a / b)`."""
    if is_constant(b) and b == 0:
        raise Declined("It divides by zero.")
    if is_constant(a) and is_constant(b):
        return a % b
    if kind_of(a) is float:
        return Scalar(*_binary(aten.remainder, a, b), float)
    (low, high), (least, most) = bounds(a), bounds(b)
    if low >= 0 and high < least:
        return a
    return integer(*_binary(aten.remainder, a, b), min(least + 1, 0), max(most - 1, 0))


def divmod_of(a: Narrow, b: Narrow) -> tuple[Narrow, Narrow]:
    """Of integers whose magnitudes add up to 2^24 at most."""
    rest = remainder(a, b)
    least, most = bounds(b)
    divisors = [d for d in (least, -1, 1, most) if d and least <= d <= most]
    quotients = [x // d for x in bounds(a) for d in divisors]
    return as_integer(div(sub(a, rest), b), min(quotients), max(quotients)), rest


def bitwise_bounds(function: Callable[[int, int], int], a: Bounds, b: Bounds) -> Bounds:
    span = 1 << max((x if x >= 0 else ~x).bit_length() for x in (*a, *b))
    natural = [high for low, high in (a, b) if low >= 0]
    if function is operator.and_ and natural:
        return 0, min(natural)
    return (0 if len(natural) == 2 else -span), span - 1


def bitwise(function: Callable[[int, int], int], a: Narrow, b: Narrow) -> Narrow:
    """`function` is operator.and_ or operator.or_."""
    if is_constant(a) and is_constant(b):
        return function(a, b)
    packet = aten.bitwise_and if function is operator.and_ else aten.bitwise_or
    return integer(*_binary(packet, a, b), *bitwise_bounds(function, bounds(a), bounds(b)))


def compare(name: str, a: Narrow, b: Narrow) -> Narrow:
    """`name` is one of lt, le, gt, ge, eq and ne."""
    function = getattr(operator, name)
    if is_constant(a) and is_constant(b):
        return function(a, b)
    if kind_of(a) is kind_of(b) is int:
        low, high = corners(operator.sub, bounds(a), bounds(b))
        answers = {function(difference, 0) for difference in (low, 0, high) if low <= difference <= high}
        if len(answers) == 1:
            return answers.pop()
    return Scalar(*_binary(getattr(aten, name), a, b), bool, 0, 1)


def _logical(op: compat.OpOverload, deciding: bool, a: Narrow, b: Narrow) -> Narrow:
    for one, other in ((a, b), (b, a)):
        if is_constant(one):
            return deciding if one == deciding else other
    return Scalar(a.code, a.code.call(op, a.node, b.node), bool, 0, 1)


def both(a: Narrow, b: Narrow) -> Narrow:
    return _logical(aten.logical_and.default, False, a, b)


def either(a: Narrow, b: Narrow) -> Narrow:
    return _logical(aten.logical_or.default, True, a, b)


def negation(x: Narrow) -> Narrow:
    return not x if is_constant(x) else replace(x, node=x.code.call(aten.logical_not.default, x.node))


def where(condition: Narrow, a: Narrow, b: Narrow) -> Narrow:
    """`a` and `b` are of one kind."""
    if is_constant(condition):
        return a if condition else b
    code = condition.code
    node = code.call(aten.where.self, condition.node, code.node(a), code.node(b))
    if kind_of(a) is not int:
        return Scalar(code, node, kind_of(a))
    ends = (*bounds(a), *bounds(b))
    return integer(code, node, min(ends), max(ends))


def function_of(op: compat.OpOverload, x: Narrow) -> Narrow:
    """One of the generator's functions from float to float."""
    if not is_constant(x):
        return Scalar(x.code, x.code.call(op, x.node), float)
    with compat.unset_fake_temporarily():
        return op(torch.tensor(x, dtype=torch.float32, device="cpu")).item()


def truncated(x: Narrow) -> Narrow:
    """A float without its fraction. From 2^23 on there is none, which also spares Inf and NaN."""
    size = function_of(aten.abs.default, x)
    whole = sub(size, remainder(size, 1.0))
    signed = where(compare("lt", x, 0.0), function_of(aten.neg.default, whole), whole)
    return where(compare("lt", size, float(EXACT // 2)), signed, x)


def floored(x: Narrow) -> Narrow:
    whole = truncated(x)
    return where(compare("gt", whole, x), sub(whole, 1.0), whole)
