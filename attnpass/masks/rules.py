"""What each ATen op does to formulas. A rule gets the op's fake result and its arguments by their schema names."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from attnpass import compat
from attnpass.errors import Declined
from attnpass.masks import algebra as alg
from attnpass.masks import pointwise
from attnpass.masks.formula import Formula, Index, Shape, with_item, wrapped
from attnpass.masks.terms import ZERO, Axis, Const, Leaf, Term, axes_in, is_size

aten = torch.ops.aten
MAX_PIECES = 16  # of a concatenation; simplifying compares each with every other


@dataclass(frozen=True)
class Result:
    shape: Shape
    dtype: torch.dtype

    def formula(self, element: Callable[[Index], Term]) -> Formula:
        return Formula(self.shape, self.dtype, element)


Rule = Callable[..., Formula]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def scalar_term(value: Any) -> Term:
    """A Python number, a size, or the leaf of a symbolic float."""
    if isinstance(value, float):
        return Const(value, None)
    if isinstance(value, bool | int | sympy.Basic):
        return sympy.sympify(value)
    raise Declined(f"A {type(value).__name__} is not a number that masks can use.")


def stored(value: Any, dtype: torch.dtype) -> Formula:
    """A tensor or a number as a formula of `dtype`."""
    if isinstance(value, Formula):
        return value.to(dtype)
    term = scalar_term(value)
    if pointwise.is_constant(term):
        return Formula.filled((), dtype, pointwise.constant(pointwise.number(term), dtype))
    if isinstance(term, Leaf):
        if not dtype.is_floating_point:
            raise Declined("A float that changes is stored as an integer.")
        wide = torch.promote_types(dtype, torch.float32)  # Metal has no float64
        one = pointwise.constant(1, wide)
        return Formula.filled((), wide, pointwise.arithmetic(aten.mul.Tensor, one, term)).to(dtype)
    return Formula.filled((), torch.int64, term).to(dtype)


# The lifter sees from requires_grad where a gradient is cut.
@rule("alias detach lift_fresh lift_fresh_copy")
def _same(out: Result, self: Formula) -> Formula:
    return self


@rule("clone _to_copy")
def _copy(out: Result, self: Formula, **_: Any) -> Formula:
    return out.formula(self.to(out.dtype).at)


@rule("view _unsafe_view _reshape_alias unsqueeze squeeze")
def _reshape(out: Result, self: Formula, **_: Any) -> Formula:
    if out.dtype != self.dtype:
        raise Declined("A view as another dtype is not understood.")
    return self.reshape(out.shape)


@rule("expand")
def _expand(out: Result, self: Formula, **_: Any) -> Formula:
    return self if out.shape == self.shape else out.formula(self.at)


@rule("permute")
def _permute(out: Result, self: Formula, dims: Sequence[int]) -> Formula:
    return self.permute(dims)


@rule("transpose t")
def _transpose(out: Result, self: Formula, dim0: int = 0, dim1: int = -1) -> Formula:
    order = list(range(len(self.shape)))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return self.permute(order)


@rule("slice")
def _slice(out: Result, self: Formula, dim: int, start: Any, end: Any, step: Any) -> Formula:
    dim %= len(self.shape)
    if step == 1 and (end is None or end == sys.maxsize):
        first = alg.expanded(self.shape[dim] - out.shape[dim])  # whatever the sign of a symbolic start
    else:
        first = alg.maximum(wrapped(sympy.sympify(start or 0), self.shape[dim]), ZERO)
    return self.slice(dim, first, sympy.sympify(step), out.shape[dim])


@rule("select")
def _select(out: Result, self: Formula, dim: int, index: Any) -> Formula:
    dim %= len(self.shape)
    return self.slice(dim, wrapped(sympy.sympify(index), self.shape[dim]), sympy.S.One, sympy.S.One).reshape(out.shape)


@rule("flip")
def _flip(out: Result, self: Formula, dims: Sequence[int]) -> Formula:
    flipped = {dim % max(len(self.shape), 1) for dim in dims}
    return out.formula(
        lambda index: self.at([out.shape[d] - 1 - i if d in flipped else i for d, i in enumerate(index)])
    )


@rule("repeat")
def _repeat(out: Result, self: Formula, **_: Any) -> Formula:
    added = len(out.shape) - len(self.shape)
    return out.formula(
        lambda index: self.at([alg.modulo(*pair) for pair in zip(index[added:], self.shape, strict=True)])
    )


@rule("cat")
def _cat(out: Result, tensors: Sequence[Formula], dim: int) -> Formula:
    dim %= len(out.shape)
    pieces = [piece.to(out.dtype) for piece in tensors if 0 not in piece.shape]
    if len(pieces) > MAX_PIECES:
        raise Declined("The tensor is joined from too many pieces to analyse.")

    def element(index: Index, first: int = 0, start: sympy.Expr = ZERO) -> Term:
        piece, inner = pieces[first], with_item(index, dim, index[dim] - start)
        end = start + piece.shape[dim]
        if first + 1 == len(pieces):
            return piece.near(inner)
        return alg.where(alg.below(index[dim], end), piece.near(inner), element(index, first + 1, end))

    return out.formula(element)


@rule("constant_pad_nd")
def _pad(out: Result, self: Formula, pad: Sequence[Any], value: Any) -> Formula:
    before = [0] * (len(self.shape) - len(pad) // 2) + list(pad[-2::-2])

    def element(index: Index) -> Term:
        inner = [i - offset for i, offset in zip(index, before, strict=True)]
        inside = [
            t for i, size in zip(inner, self.shape, strict=True) for t in (alg.at_least(i, 0), alg.below(i, size))
        ]
        return alg.where(alg.all_of(inside), self.near(inner), stored(value, out.dtype).at(()))

    return out.formula(element)


@rule("index")
def _index(out: Result, self: Formula, indices: Sequence[Formula | None]) -> Formula:
    given = {dim: index.to(torch.int64) for dim, index in enumerate(indices) if index is not None}
    rank = max(len(index.shape) for index in given.values())
    # Adjacent index tensors leave their dimensions in place; separated ones move them to the front.
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0

    def element(index: Index) -> Term:
        chosen, others = index[first : first + rank], iter(index[:first] + index[first + rank :])
        return self.at(
            [wrapped(given[d].at(chosen), n) if d in given else next(others) for d, n in enumerate(self.shape)]
        )

    return out.formula(element)


@rule("index_select")
def _index_select(out: Result, self: Formula, dim: int, index: Formula) -> Formula:
    if not self.shape:
        return out.formula(self.at)
    return _index(out, self, [None] * (dim % len(self.shape)) + [index.reshape((out.shape[dim],))])


@rule("embedding")
def _embedding(out: Result, weight: Formula, indices: Formula, **options: Any) -> Formula:
    if options["padding_idx"] != -1 or options["scale_grad_by_freq"] or options["sparse"]:
        raise Declined("This embedding has a gradient of its own.")
    return out.formula(lambda index: weight.at([indices.at(index[:-1]), index[-1]]))


@rule("gather")
def _gather(out: Result, self: Formula, dim: int, index: Formula, **_: Any) -> Formula:
    if not self.shape or not index.shape:
        raise Declined("A gather from or by a 0-d tensor is not understood.")
    return out.formula(lambda at: self.at(with_item(at, dim % len(at), index.at(at))))


@rule("full full_like new_full scalar_tensor fill")
def _full(out: Result, **arguments: Any) -> Formula:
    value = next(arguments[name] for name in ("fill_value", "s", "value") if name in arguments)
    return out.formula(stored(value, out.dtype).at)


@rule("ones ones_like new_ones")
def _ones(out: Result, **_: Any) -> Formula:
    return _full(out, value=1)


@rule("zeros zeros_like new_zeros zero")
def _zeros(out: Result, **_: Any) -> Formula:
    return _full(out, value=0)


@rule("copy")
def _overwrite(out: Result, self: Formula, src: Formula, **_: Any) -> Formula:
    return _full(out, value=src)


@rule("arange")
def _arange(out: Result, end: Any, start: Any = 0, step: Any = 1, **_: Any) -> Formula:
    if not all(is_size(scalar_term(number)) for number in (start, step)):
        raise Declined("A range of fractions is not understood.")
    return Formula(out.shape, torch.int64, lambda index: alg.expanded(start + index[0] * step)).to(out.dtype)


@rule("eye")
def _eye(out: Result, **_: Any) -> Formula:
    return Formula(out.shape, torch.bool, lambda index: alg.equal(*index)).to(out.dtype)


@rule("where")
def _where(out: Result, condition: Formula, self: Any, other: Any) -> Formula:
    test, a, b = condition.to(torch.bool), stored(self, out.dtype), stored(other, out.dtype)
    return out.formula(lambda index: alg.where(test.at(index), a.at(index), b.at(index)))


@rule("masked_fill")
def _masked_fill(out: Result, self: Formula, mask: Formula, value: Any) -> Formula:
    return _where(out, mask, value, self)


@rule("index_put")
def _index_put(
    out: Result, self: Formula, indices: Sequence[Formula | None], values: Formula, accumulate: bool
) -> Formula:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    dim, mask = given[0]
    if accumulate or len(given) > 1 or mask.dtype != torch.bool or any(size != 1 for size in values.shape):
        raise Declined("Only one value written through a boolean mask is understood.")
    trailing = (sympy.S.One,) * (len(self.shape) - dim - len(mask.shape))
    return _where(out, mask.reshape(mask.shape + trailing), values.reshape(()), self)


@rule("tril")
def _tril(out: Result, self: Formula, diagonal: Any) -> Formula:
    return _where(out, Formula(out.shape, torch.bool, lambda i: alg.at_least(diagonal, i[-1] - i[-2])), self, 0)


@rule("triu")
def _triu(out: Result, self: Formula, diagonal: Any) -> Formula:
    return _where(out, Formula(out.shape, torch.bool, lambda i: alg.at_least(i[-1] - i[-2], diagonal)), self, 0)


@rule("cumsum")
def _cumsum(out: Result, self: Formula, dim: int, **_: Any) -> Formula:
    addend = self.to(out.dtype)
    axes: Sequence[Axis] = addend.axes()
    if out.dtype != torch.int64 or not axes or axes[dim] in axes_in(addend.at(axes)):
        raise Declined("A running sum is understood only of equal integers.")
    return out.formula(lambda index: pointwise.wrapped(alg.expanded(addend.at(index) * (index[dim] + 1))))


@rule("clamp")
def _clamp(out: Result, self: Formula, min: Any, max: Any) -> Formula:
    for limit, op in ((min, aten.clamp_min), (max, aten.clamp_max)):
        if limit is not None:
            self = elementwise(op.Tensor if isinstance(limit, Formula) else op.default, out, [self, limit], {})
    return self


# Elementwise, though not all are tagged so.
_UNTAGGED = {"floor_divide", "rsub", "__lshift__", "__rshift__", "bitwise_and", "bitwise_or", "bitwise_xor"}


def is_elementwise(op: compat.OpOverload) -> bool:
    if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
        return False
    return torch.Tag.pointwise in op.tags or op.overloadpacket.__name__ in _UNTAGGED


def elementwise(op: compat.OpOverload, out: Result, args: Sequence[Any], keywords: dict[str, Any]) -> Formula:
    name = op.overloadpacket.__name__
    keywords = {key: value for key, value in keywords.items() if value is not None and (key, value) != ("alpha", 1)}
    if any(not isinstance(value, bool | int | float | str) for value in keywords.values()):
        raise Declined(f"The options of {op} are not understood.")
    if name in ("add", "sub", "rsub") and len(args) == 3 and args[2] == 1:
        args = args[:2]
    if name in ("mul", "div") and _is_wider_scalar(args[1], out.dtype):
        # torch multiplies 16-bit values by such a scalar as it is, which may be too large for 16 bits.
        return elementwise(op, Result(out.shape, torch.float32), args, keywords).to(out.dtype)
    dtype = (
        torch.bool if name.startswith("logical_") else _compute_dtype(args) if out.dtype == torch.bool else out.dtype
    )
    operands = [arg.to(dtype) if isinstance(arg, Formula) else scalar_term(arg) for arg in args]
    if not dtype.is_floating_point and dtype != torch.bool:
        operands = [sympy.Integer(bool(x)) if not isinstance(x, Formula) and alg.is_test(x) else x for x in operands]
    dtypes = [dtype if isinstance(operand, Formula) else None for operand in operands]

    def element(index: Index) -> Term:
        terms = [operand.at(index) if isinstance(operand, Formula) else operand for operand in operands]
        return pointwise.apply(op, terms, dtypes, out.dtype, **keywords)

    return out.formula(element)


def _is_wider_scalar(operand: Any, result: torch.dtype) -> bool:
    is_scalar = isinstance(operand, Formula) and not operand.shape
    return is_scalar and result.is_floating_point and result.itemsize == 2 < operand.dtype.itemsize


def _compute_dtype(args: Sequence[Any]) -> torch.dtype:
    """The dtype in which torch compares these operands."""

    def stand_in(arg: Any) -> Any:
        if isinstance(arg, Formula):
            return torch.empty((1,) if arg.shape else (), dtype=arg.dtype, device="meta")
        return 0.0 if isinstance(arg, Leaf) else 0 if isinstance(arg, sympy.Basic) else arg

    if len(args) == 2:
        return torch.result_type(*map(stand_in, args))
    return functools.reduce(torch.promote_types, (arg.dtype for arg in args if isinstance(arg, Formula)))
