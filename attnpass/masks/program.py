"""A predicate as the postfix program that run-time plans evaluate.

Nearly every mask compares something that depends on the query alone with something that depends on the key
alone. The program takes those two vectors, so the mask is never built. Any other part is a boolean table.
"""

import enum
from dataclasses import dataclass, field

import sympy
from sympy import And, Not, Or
from sympy.logic.boolalg import Boolean

from attnpass.masks import algebra, overflow
from attnpass.masks.terms import TRUE, Axis, Floor, Holds, IsZero, Load, NonNegative, Term, axes_in, symbols_in


class Opcode(enum.IntEnum):
    """The same numbers as in csrc/plan.h. Each is followed by an argument, which only TABLE uses."""

    AND = 0
    OR = 1
    NOT = 2
    ROW_AT_LEAST = 3
    ROW_AT_MOST = 4
    ROW_EQUALS = 5
    TABLE = 6  # the argument is the number of keys that share a column


@dataclass
class Program:
    query: Axis
    key: Axis
    code: list[int] = field(default_factory=list)
    operands: list[tuple[Term, Axis]] = field(default_factory=list)  # each with the axis of its columns
    computed_tables: list[Term] = field(default_factory=list)  # the operands that cost a query x key tensor

    @classmethod
    def of(cls, keep: Boolean, query: Axis, key: Axis) -> "Program":
        program = cls(query, key)
        if (keep := overflow.separated(keep, query, key)) is not TRUE:
            program._add(keep)
        return program

    def _is_mixed(self, term: Term) -> bool:
        return {self.query, self.key} <= axes_in(term)

    def _separates(self, test: Boolean) -> bool:
        """Whether some part of the test can be evaluated without a table of its own."""
        if not self._is_mixed(test):
            return False
        if isinstance(test, And | Or | Not):
            return any(map(self._separates, test.args)) or not all(map(self._is_mixed, test.args))
        if isinstance(test, Holds):
            return isinstance(test.subject, Load)
        return not any(map(self._is_mixed, algebra.summands(test.subject)))

    def _add(self, test: Boolean) -> None:
        if not self._separates(test) or isinstance(test, Holds):
            self._add_table(test)
        elif isinstance(test, Not):
            self._add(test.args[0])
            self.code += [Opcode.NOT, 0]
        elif isinstance(test, And | Or):
            groups: dict[object, list[Boolean]] = {}
            for part in test.args:
                kind = part if self._separates(part) else axes_in(part) & {self.query, self.key}
                groups.setdefault(kind, []).append(part)
            for position, parts in enumerate(groups.values()):
                self._add(test.func(*parts))
                self.code += [Opcode.AND if isinstance(test, And) else Opcode.OR, 0] if position else []
        else:
            self._add_comparison(test)

    def _add_comparison(self, test: NonNegative | IsZero) -> None:
        # a > b is written as not (a <= b), and nothing is negated, so that sentinel values cannot overflow.
        difference, strict = test.difference() if isinstance(test, NonNegative) else (test.subject, False)
        column = sympy.Add(*(part for part in algebra.summands(difference) if self.key in axes_in(part)))
        row = algebra.expanded(difference - column)
        row_is_larger = column.could_extract_minus_sign()
        self.operands += [(side, self.key) for side in ((row, -column) if row_is_larger else (-row, column))]
        if isinstance(test, IsZero):
            self.code += [Opcode.ROW_EQUALS, 0]
        else:
            self.code += [Opcode.ROW_AT_LEAST if row_is_larger != strict else Opcode.ROW_AT_MOST, 0]
            self.code += [Opcode.NOT, 0] if strict else []

    def _add_table(self, test: Boolean) -> None:
        load = test.subject if isinstance(test, Holds) and isinstance(test.subject, Load) else None
        keyed = (
            [pair for pair in zip(load.indices, load.leaf.shape, strict=True) if self.key in axes_in(pair[0])]
            if load
            else []
        )
        if len(keyed) == 1 and self._is_mixed(test):
            ((index, size),) = keyed
            if isinstance(index, Floor) and index.args[0] == self.key and index.args[1].is_Integer:
                column = Axis("column", size)
                self.operands.append((algebra.substitute(test, {index: column}), column))
                self.code += [Opcode.TABLE, int(index.args[1])]
                return
        self.operands.append((test, self.key))
        self.code += [Opcode.TABLE, 1]
        if self._is_mixed(test) and not is_view(test, self.query, self.key):
            self.computed_tables.append(test)


def is_view(term: Term, query: Axis, key: Axis) -> bool:
    """Whether the term is an existing tensor, read along its own dimensions."""
    load = term.subject if isinstance(term, Holds) else term
    return isinstance(load, Load) and not any(
        {query, key} <= axes_in(index) or (axes_in(index) & {query, key} and index.has(Load)) for index in load.indices
    )


def by_distance(bias: Term, query: Axis, key: Axis) -> tuple[Term, Axis] | None:
    """The bias over one axis that counts query - key from its lowest value, if it depends on nothing else of them."""
    if not {query, key} <= axes_in(bias):
        return None
    # Plain symbols have no range, so nothing is simplified for a range that the real indices do not have.
    anywhere, gap = sympy.Dummy(integer=True), sympy.Dummy(integer=True)
    shifted = _expand_sums(bias.xreplace({query: anywhere + gap, key: anywhere + key.size - 1}))
    distance = Axis("distance", query.size + key.size - 1)
    return None if anywhere in symbols_in(shifted) else (algebra.substitute(shifted, {gap: distance}), distance)


def _expand_sums(term: Term) -> Term:
    rebuilt = term.func(*map(_expand_sums, term.args)) if term.args else term
    return algebra.expanded(rebuilt) if isinstance(rebuilt, sympy.Add | sympy.Mul) else rebuilt
