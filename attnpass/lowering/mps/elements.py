"""Tensors inside a mod as functions from an index to one value, since the shader has only scalars.

Views become index arithmetic, and reductions of a static length are unrolled.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from attnpass.errors import Declined
from attnpass.lowering.mps import arithmetic, scalars, wide
from attnpass.lowering.mps.arithmetic import Value, add, compare, mul, where
from attnpass.lowering.mps.rules import RULES

MAX_UNROLLED = 256
Index = tuple[Value, ...]
Element = Callable[[Index], Value]


@dataclass(frozen=True)
class Result:
    shape: tuple[int, ...]
    dtype: torch.dtype  # as in eager


@dataclass(frozen=True)
class Elements(Result):
    element: Element

    @classmethod
    def of(cls, result: Result, element: Element) -> "Elements":
        return cls(result.shape, result.dtype, functools.cache(element))

    def at(self, index: Sequence[Value]) -> Value:
        """Broadcasts as torch does."""
        own = zip(self.shape, index[len(index) - len(self.shape) :], strict=True)
        return self.element(tuple(0 if size == 1 else i for size, i in own))


def _with(index: Sequence[Value], dim: int, *items: Value) -> Index:
    dim %= len(index)
    return (*index[:dim], *items, *index[dim + 1 :])


def _position(i: Value, size: int) -> Value:
    """An index that counts from the end if it is negative. Out of range it is an error in eager."""
    if not 0 < size < wide.NARROW:
        raise Declined(f"It indexes a dimension of {size} elements, and the shader's indices are float32.")
    if isinstance(i, wide.Wide):
        i = scalars.as_integer(wide.as_float(i), -size if i.low < 0 else 0, size - 1)
    low, high = scalars.bounds(i)
    if low >= size or high < -size:
        raise Declined("An index is out of range.")
    if low < 0 and not scalars.is_constant(i):
        i.code.note("negative_index")
    i = scalars.known_within(i, -size, size - 1)
    return scalars.known_within(scalars.where(scalars.compare("lt", i, 0), scalars.add(i, size), i), 0, size - 1)


def _flat(index: Index, shape: Sequence[int]) -> Value:
    return functools.reduce(add, (mul(i, math.prod(shape[dim + 1 :])) for dim, i in enumerate(index)), 0)


def _reshape(out: Result, x: Elements, *_: Any, **__: Any) -> Element:
    def element(index: Index) -> Value:
        kept = [i for i, size in zip(index, out.shape, strict=True) if size != 1]
        if [size for size in out.shape if size != 1] == [size for size in x.shape if size != 1]:
            return x.at([0 if size == 1 else kept.pop(0) for size in x.shape])
        flat, source = _flat(index, out.shape), []
        for size in reversed(x.shape):
            flat, i = arithmetic.divmod_of(flat, size)
            source.append(i)
        return x.at(source[::-1])

    return element


def _expand(out: Result, x: Elements, *_: Any, **__: Any) -> Element:
    return x.at


def _permute(out: Result, x: Elements, order: Sequence[int]) -> Element:
    order = [dim % len(order) for dim in order]
    return lambda index: x.at([index[order.index(dim)] for dim in range(len(order))])


def _select(out: Result, x: Elements, dim: int, i: int) -> Element:
    dim %= len(x.shape)
    return lambda index: x.at((*index[:dim], i % x.shape[dim], *index[dim:]))


def _slice(out: Result, x: Elements, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Element:
    first = slice(start, end).indices(x.shape[dim])[0]
    return lambda index: x.at(_with(index, dim, add(mul(index[dim], step), first)))


def _index(out: Result, x: Elements, indices: Sequence[Elements | None]) -> Element:
    given = {dim: i for dim, i in enumerate(indices) if i is not None}
    if any(i.dtype in (torch.bool, torch.uint8) for i in given.values()):
        raise Declined("It indexes with a mask.")
    rank = max(len(i.shape) for i in given.values())
    # The indices' dimensions stay in place if they are neighbours, and come first otherwise.
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0

    def element(index: Index) -> Value:
        shared, others = index[first : first + rank], [*index[:first], *index[first + rank :]]
        sizes = enumerate(x.shape)
        return x.at([_position(given[dim].at(shared), size) if dim in given else others.pop(0) for dim, size in sizes])

    return element


def _embedding(out: Result, table: Elements, rows: Elements, *_: Any) -> Element:
    return _index(out, table, [rows])


def _gather(out: Result, x: Elements, dim: int, indices: Elements, **_: Any) -> Element:
    return lambda index: x.at(_with(index, dim, _position(indices.at(index), x.shape[dim])))


def _iota(out: Result, length: int, *, start: int, step: int, **_: Any) -> Element:
    return lambda index: add(mul(index[0], step), start)


def _chosen(position: Value, starts: Sequence[int], option: Callable[[int], Value]) -> Value:
    """`option(n)` for the last n whose start the position has reached."""
    low, high = scalars.bounds(position)
    ends = [*starts[1:], math.inf]
    first, *others = [n for n, start in enumerate(starts) if start <= high and low < ends[n]]
    if len(others) >= MAX_UNROLLED:
        raise Declined(f"It chooses among more than {MAX_UNROLLED} values.")
    return functools.reduce(lambda x, n: where(compare("ge", position, starts[n]), option(n), x), others, option(first))


def _cat(out: Result, parts: Sequence[Elements], dim: int = 0) -> Element:
    parts = [part for part in parts if math.prod(part.shape)]
    starts = [0, *itertools.accumulate(part.shape[dim] for part in parts[:-1])]

    def element(index: Index) -> Value:
        def option(n: int) -> Value:
            inside = arithmetic.minimum(arithmetic.maximum(add(index[dim], -starts[n]), 0), parts[n].shape[dim] - 1)
            return arithmetic.cast(parts[n].at(_with(index, dim, inside)), out.dtype)

        return _chosen(index[dim], starts, option)

    return element


def constant(out: Result, numbers: Sequence[Any]) -> Element:
    """`numbers` are in row-major order."""
    return lambda index: _chosen(_flat(index, out.shape), range(len(numbers)), numbers.__getitem__)


def _reduction(op: str, averages: bool = False) -> Callable[..., Element]:
    def unrolled(out: Result, x: Elements, dims: Any = None, keepdim: bool = False, **_: Any) -> Element:
        dims = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
        dims = sorted(dim % len(x.shape) for dim in dims) if x.shape else []
        count = math.prod(x.shape[dim] for dim in dims)
        if not 0 < count <= MAX_UNROLLED:
            raise Declined(f"It reduces {count} values, and 1 to {MAX_UNROLLED} can be unrolled.")
        kind = arithmetic.kind_of_dtype(out.dtype)
        # `any` of bytes returns bytes.
        dtype = torch.bool if op.startswith("logical") else out.dtype
        rules = [rule for rule in RULES[op] if arithmetic.kind_of_dtype(dtype) in rule.kinds]

        def element(index: Index) -> Value:
            outer = [i for dim, i in enumerate(index) if not (keepdim and dim in dims)]
            terms = []
            for inner in itertools.product(*(range(x.shape[dim]) for dim in dims)):
                source = list(outer)
                for dim, i in zip(dims, inner, strict=True):
                    source.insert(dim, i)
                terms.append(arithmetic.cast(x.at(source), dtype))
            total = arithmetic.cast(functools.reduce(rules[-1].write, terms), out.dtype)
            return scalars.div(total, kind(count)) if averages else total

        return element

    return unrolled


Make = Callable[..., Element]
VIEWS: dict[str, Make] = {
    **dict.fromkeys(("view", "reshape", "_unsafe_view", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("expand", "alias", "detach", "clone", "lift_fresh", "lift_fresh_copy"), _expand),
    **dict.fromkeys(("index", "_unsafe_index"), _index),
    "permute": _permute,
    "select": _select,
    "slice": _slice,
    "embedding": _embedding,
    "gather": _gather,
    "iota": _iota,
    "cat": _cat,
}
REDUCTIONS: dict[str, Make] = {
    "sum": _reduction("add"),
    "mean": _reduction("add", averages=True),
    "prod": _reduction("mul"),
    "any": _reduction("logical_or"),
    "all": _reduction("logical_and"),
    "amax": _reduction("maximum"),
    "amin": _reduction("minimum"),
    "max": _reduction("maximum"),
    "min": _reduction("minimum"),
}
