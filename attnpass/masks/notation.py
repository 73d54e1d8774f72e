"""Terms in the notation that their author would use: `q // 16 >= k // 16`, with the user's names for tensors."""

import re

import sympy
from sympy.printing.str import StrPrinter

from attnpass.masks import algebra, pointwise
from attnpass.masks.overflow import sides
from attnpass.masks.terms import Floor, Holds, IsZero, Leaf, Load, Max, Min, Mod, NonNegative, Op, Select, Term, axes_in

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "ne": "!="}
_OPERATORS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "bitwise_xor": "^", "bitwise_and": "&", "bitwise_or": "|"}


def input_name(leaf: Leaf) -> str | None:
    """The user's name for an input of the graph, from Dynamo's: `l_kwargs_attention_mask_` is `attention_mask`."""
    name = leaf.name.partition("@")[0]
    if not re.match("[lg]_", name) or re.search("closure_\\d+_cell_contents", name):
        return None
    name = re.sub("^.*_(buffers|parameters)_|^[lg]_(self_|kwargs_)*", "", name).strip("_")
    return None if re.fullmatch("(args|stack)_?[\\d_]*", name) else name


def written(term: Term) -> str:
    return str(_Printer().doprint(algebra.unwrapped(term)))


class _Printer(StrPrinter):
    """sympy finds these methods by the names of the terms' classes."""

    printmethod = "_unused"

    def _operand(self, term: Term) -> str:
        text = str(self._print(term))
        bare = term.is_Atom or isinstance(term, Load | Max | Min | Select) or text.endswith("]")
        return text if bare else f"({text})"

    def _print_Load(self, load: Load) -> str:
        indices = [self._print(index) for index in load.indices if axes_in(index)]
        return f"{self._print(load.leaf)}[{', '.join(indices)}]" if indices else str(self._print(load.leaf))

    def _print_Leaf(self, leaf: Leaf) -> str:
        return input_name(leaf) or "tensor"

    def _print_Op(self, op: Op) -> str:
        name = op.signature.name
        if op.signature.op in (pointwise.CAST, pointwise.DETACH):
            return str(self._print(op.operands[0]))
        if name in _OPERATORS and not op.signature.keywords:
            return f" {_OPERATORS[name]} ".join(map(self._operand, op.operands))
        return f"{name}({', '.join(map(self._print, op.operands))})"

    def _print_Select(self, select: Select) -> str:
        condition, a, b = select.args
        if isinstance(condition, NonNegative) and condition.subject == a and not axes_in(algebra.expanded(b - a)):
            return str(self._print(a))  # an index that counts from the end if it is negative
        return f"where({', '.join(map(self._print, select.args))})"

    def _print_Floor(self, term: Floor) -> str:
        return " // ".join(map(self._operand, term.args))

    def _print_Mod(self, term: Mod) -> str:
        return " % ".join(map(self._operand, term.args))

    def _print_Max(self, term: Max) -> str:
        a, b = term.args[:2]
        return f"abs({self._print(a)})" if a + b == 0 else f"max({', '.join(map(self._print, term.args))})"

    def _print_Min(self, term: Min) -> str:
        return f"min({', '.join(map(self._print, term.args))})"

    def _print_Holds(self, test: Holds) -> str:
        return str(self._print(test.subject))

    def _print_NonNegative(self, test: NonNegative) -> str:
        difference, strict = test.difference()
        larger, smaller = sides(difference)
        if axes_in(smaller) and not axes_in(larger):
            return f"{self._print(smaller)} {'<' if strict else '<='} {self._print(larger)}"
        return f"{self._print(larger)} {'>' if strict else '>='} {self._print(smaller)}"

    def _print_IsZero(self, test: IsZero) -> str:
        return " == ".join(self._operand(x) if isinstance(x, Op) else self._print(x) for x in sides(test.subject))

    def _print_Not(self, test: sympy.Not) -> str:
        (inner,) = test.args
        if isinstance(inner, IsZero):
            return " != ".join(map(self._print, sides(inner.subject)))
        return f"not {self._operand(inner)}"

    def _print_And(self, test: sympy.And) -> str:
        return " and ".join(self._operand(x) if isinstance(x, sympy.Or) else self._print(x) for x in test.args)

    def _print_Or(self, test: sympy.Or) -> str:
        return " or ".join(map(self._print, test.args))

    def parenthesize(self, item: Term, level: int, strict: bool = False) -> str:
        # Whatever the level: sympy gives a negative product that of a sum, but `-k // 4` is not `-(k // 4)`.
        if isinstance(item, Floor | Mod | Op):
            return self._operand(item)
        return str(super().parenthesize(item, level, strict))
