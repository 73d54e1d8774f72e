"""The terms that describe one element of a tensor. Build them through `algebra` and `pointwise`.

Integers are exact sympy arithmetic and booleans are sympy logic. Floats are only `Const`, `Load`, `Select` and
`Op`, which sympy cannot rearrange: float arithmetic does not obey its laws.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import sympy
import torch
from sympy.logic.boolalg import Boolean

Term: TypeAlias = sympy.Basic
TRUE, FALSE, ZERO = sympy.true, sympy.false, sympy.S.Zero


class _Tagged(sympy.Symbol):
    """A symbol that carries data, which takes part in its identity."""

    def __new__(cls, name: str, data: Any, **assumptions: bool) -> Self:
        symbol: Self = sympy.Symbol.__xnew__(cls, name, **assumptions)
        symbol.data, symbol.identity = data, (name, repr(data))
        return symbol

    def _hashable_content(self) -> tuple[str, str]:
        identity: tuple[str, str] = self.identity
        return identity

    def __getnewargs_ex__(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        raise TypeError("Terms belong to one compilation and cannot be copied.")


class Axis(_Tagged):
    """An index that runs from 0 to `size` - 1."""

    def __new__(cls, name: str, size: sympy.Expr | int) -> Self:
        return super().__new__(cls, name, sympy.sympify(size), integer=True, nonnegative=True)

    @property
    def size(self) -> sympy.Expr:
        return self.data

    @property
    def value(self) -> sympy.Expr:
        return ZERO if self.size == 1 else self


class Axes(NamedTuple):
    """The four axes of attention's scores."""

    batch: Axis
    head: Axis
    query: Axis
    key: Axis

    @classmethod
    def of(cls, *sizes: sympy.Expr) -> "Axes":
        return cls(*(Axis(name, size) for name, size in zip("bhqk", sizes, strict=True)))


class Leaf(_Tagged):
    """A value of the graph that is taken as it is. The lifter knows which node it stands for."""

    def __new__(cls, name: str, dtype: torch.dtype | None, shape: tuple[sympy.Expr, ...]) -> Self:
        return super().__new__(cls, name, (dtype, shape))

    @property
    def dtype(self) -> torch.dtype | None:
        """None for a Python number."""
        dtype: torch.dtype | None = self.data[0]
        return dtype

    @property
    def shape(self) -> tuple[sympy.Expr, ...]:
        return tuple(self.data[1])


class BlockTable(Leaf):
    """The blocks that a BlockMask lists."""


class Const(_Tagged):
    """A float, already rounded to its dtype. A Python float has none."""

    def __new__(cls, value: float, dtype: torch.dtype | None) -> Self:
        return super().__new__(cls, repr(float(value)), (float(value), dtype))

    @property
    def value(self) -> float:
        return float(self.data[0])

    @property
    def dtype(self) -> torch.dtype | None:
        dtype: torch.dtype | None = self.data[1]
        return dtype


@dataclass(frozen=True)
class Signature:
    """An elementwise ATen op and its dtypes. An operand without a dtype is a Python number."""

    op: Any
    operands: tuple[torch.dtype | None, ...]
    result: torch.dtype
    keywords: tuple[tuple[str, Any], ...] = ()

    @property
    def name(self) -> str:
        return str(self.op.overloadpacket.__name__)


class _Call(sympy.Expr):
    is_commutative = True

    def __new__(cls, *args: Any) -> Self:
        call: Self = sympy.Expr.__new__(cls, *map(sympy.sympify, args))
        return call


class Load(_Call):
    """Load(leaf, *indices). The indices are within range."""

    @property
    def leaf(self) -> Leaf:
        leaf: Leaf = self.args[0]
        return leaf

    @property
    def indices(self) -> tuple[sympy.Expr, ...]:
        return tuple(self.args[1:])

    def _sympystr(self, printer: Any) -> str:
        return f"{self.leaf}[{', '.join(map(printer.doprint, self.indices))}]"


class Op(_Call):
    """An elementwise op that is carried along uninterpreted."""

    @classmethod
    def of(cls, signature: Signature, *operands: Term) -> Self:
        return cls(_Tagged(signature.name, signature), *operands)

    @property
    def signature(self) -> Signature:
        signature: Signature = self.args[0].data
        return signature

    @property
    def operands(self) -> tuple[Term, ...]:
        return tuple(self.args[1:])

    def _sympystr(self, printer: Any) -> str:
        return f"{self.signature.name}({', '.join(map(printer.doprint, self.operands))})"


class Select(_Call):
    """Select(condition, if_true, if_false), for numbers."""


class Floor(_Call):
    """Floor(a, n) is a // n, for a positive size n."""


class Mod(_Call):
    """Mod(a, n) is a % n, for a positive size n."""


class Max(_Call):
    """The larger of two integers."""


class Min(_Call):
    """The smaller of two integers."""


class Wrapped(_Call):
    """Wrapped(a) is what int64 arithmetic makes of a sum of products that may overflow."""


class _Test(Boolean):
    def __new__(cls, subject: sympy.Expr) -> Self:
        test: Self = sympy.Basic.__new__(cls, subject)
        return test

    @property
    def subject(self) -> sympy.Expr:
        return self.args[0]


class NonNegative(_Test):
    """The normal form of every integer inequality."""

    def difference(self) -> tuple[sympy.Expr, bool]:
        """(d, strict) for `d > 0` or `d >= 0`. Comparing strictly needs no subtraction, which could overflow."""
        strict = bool(self.subject.as_coeff_Add()[0] == -1)
        return self.subject + int(strict), strict

    def _sympystr(self, printer: Any) -> str:
        return f"({printer.doprint(self.subject)} >= 0)"


class IsZero(_Test):
    """The normal form of every integer equation."""

    def _sympystr(self, printer: Any) -> str:
        return f"({printer.doprint(self.subject)} == 0)"


class Holds(_Test):
    """A boolean `Load` or `Op`."""

    def _sympystr(self, printer: Any) -> str:
        return str(printer.doprint(self.subject))


@functools.lru_cache(maxsize=4096)
def symbols_in(term: Term) -> frozenset[sympy.Symbol]:
    return frozenset([term]) if isinstance(term, sympy.Symbol) else frozenset().union(*map(symbols_in, term.args))


def axes_in(term: Term) -> frozenset[Axis]:
    return frozenset(symbol for symbol in symbols_in(term) if isinstance(symbol, Axis))


def leaves_in(term: Term) -> list[Leaf]:
    return sorted((symbol for symbol in symbols_in(term) if isinstance(symbol, Leaf)), key=str)


@functools.lru_cache(maxsize=4096)
def is_size(term: Term) -> bool:
    """Whether the term is an integer that torch's own size arithmetic can compute."""
    return isinstance(term, sympy.Expr) and not term.has(_Tagged, _Call)


@functools.lru_cache(maxsize=4096)
def weight(term: Term) -> int:
    """The number of nodes in the term, written out as a tree."""
    return 1 + sum(weight(part) for part in term.args)


def float_dtype(term: Term) -> torch.dtype | None:
    """The dtype of a float term; None for an integer, a boolean or a Python number."""
    if isinstance(term, Select):
        return float_dtype(term.args[1])
    if isinstance(term, Op):
        dtype: torch.dtype | None = term.signature.result
    else:
        dtype = term.leaf.dtype if isinstance(term, Load) else term.dtype if isinstance(term, Const) else None
    return dtype if dtype is not None and dtype.is_floating_point else None
