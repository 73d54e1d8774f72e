"""A mask in words."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import sympy
from sympy import And, Not, Or
from sympy.logic.boolalg import Boolean

from attnpass.masks import algebra
from attnpass.masks.forms import band
from attnpass.masks.notation import written
from attnpass.masks.program import by_distance
from attnpass.masks.scores import Mask
from attnpass.masks.terms import (
    FALSE,
    Axis,
    BlockTable,
    Const,
    Floor,
    Holds,
    IsZero,
    Leaf,
    Load,
    Max,
    Mod,
    NonNegative,
    Term,
    axes_in,
    leaves_in,
)

_LONGEST_FORMULA, _LONGEST_UNION = 40, 64
_MOST_KINDS = 3
_LAST = ("key padding", "query padding", "listed blocks")  # a mask's structure is told first


class Part(NamedTuple):
    words: str
    reads: frozenset[Leaf]  # empty if the sizes alone decide it


def describe(mask: Mask, query: Axis, key: Axis) -> str:
    return ", ".join(part.words for part in parts_of(mask, query, key)) or "full"


def parts_of(mask: Mask, query: Axis, key: Axis) -> list[Part]:
    """The conditions that a visible key meets, and then the bias."""
    reads: dict[str, frozenset[Leaf]] = {}
    for words, leaves in _Reader(query, key).all_of(algebra.unwrapped(mask.keep), within_causal=False):
        reads[words] = reads.get(words, frozenset()) | leaves
    parts = [Part(f"({x})" if " or " in x and len(reads) > 1 else x, leaves) for x, leaves in reads.items()]
    if parts and not mask.hides:
        parts = [_part(f"fill of {mask.fill:g} outside ({', '.join(part.words for part in parts)})", mask.keep)]
    if mask.bias is not None and not (isinstance(mask.bias, Const) and mask.bias.value == 0):
        parts.append(_part(_bias_words(mask.bias, query, key), mask.bias))
    return parts


def _part(words: str, *terms: Term | None) -> Part:
    return Part(words, frozenset(leaf for term in terms if term is not None for leaf in leaves_in(term)))


class _Reader:
    def __init__(self, query: Axis, key: Axis, in_region: bool = False) -> None:
        self.query, self.key = query, key
        self.in_region = in_region  # positions may count from the region's start, as `q % n` does

    def all_of(self, keep: Boolean, within_causal: bool) -> list[Part]:
        behind, ahead, others = band(keep, self.query, self.key)
        within_causal = within_causal or ahead == 0
        parts = list(self._take_neighbourhood(others)) + list(self._take_ranges(others))
        parts += [_part(self._test(test, within_causal), test) for test in others]
        parts.sort(key=lambda part: (_LAST.index(part.words) if part.words in _LAST else -1, part.words))
        return list(self._band(behind, ahead, within_causal)) + parts

    def _is_mixed(self, term: Term) -> bool:
        return {self.query, self.key} <= axes_in(term)

    def _is_position(self, term: sympy.Expr) -> bool:
        """Whether it is the query's position, plus an offset. Chunks of anything else are another pattern."""
        moving = [part for part in algebra.summands(term) if self.query in axes_in(part)]
        if self.in_region and len(moving) == 1 and isinstance(moving[0], Mod):
            return self._is_position(moving[0].args[0])
        return len(moving) == 1 and (moving[0] == self.query or isinstance(moving[0], Load))

    def _compares_coordinates(self, test: Boolean) -> bool:
        """Whether it sets a coordinate of the key in a grid against something of the query."""
        if not isinstance(test, NonNegative) or not self._is_mixed(test):
            return False
        of_key = [part for part in algebra.summands(test.subject) if self.key in axes_in(part)]
        return all(part.has(Floor, Mod, Load) and not self._is_mixed(part) for part in of_key)

    def _band(self, behind: sympy.Expr | None, ahead: sympy.Expr | None, within_causal: bool) -> Iterator[Part]:
        cached = self.key.size - self.query.size
        if ahead is None:
            if behind is not None and behind.is_negative:
                yield _part(f"keys at least {_number(-behind)} ahead", behind)
            elif behind is not None:
                window = f"window {_number(behind + 1)}" if within_causal else f"at most {_number(behind)} keys back"
                yield _part("anti-causal" if behind == 0 and not within_causal else window, behind)
        elif behind == ahead:
            yield _part("diagonal" if ahead == 0 else f"window ±{_number(ahead)}", ahead)
        elif behind is not None and behind.is_positive and ahead.is_positive and ahead != cached:
            yield _part(f"window -{_number(behind)} to +{_number(ahead)}", behind, ahead)
        else:
            offset = "" if ahead == 0 else " (bottom-right)" if ahead == cached else f" (offset {_number(ahead)})"
            yield _part(f"causal{offset}", ahead)
            if behind is not None:
                width = algebra.expanded(behind + ahead + 1)
                yield _part(f"window {_number(width)}", width)

    def _take_neighbourhood(self, tests: list[Boolean]) -> Iterator[Part]:
        """Each pair of tests that holds a coordinate of the key between two limits is one dimension."""
        limits = list(filter(self._compares_coordinates, tests))
        pairs = [(a, b) for a, b in itertools.combinations(limits, 2) if (a.subject + b.subject).is_Integer]
        paired = [test for pair in pairs for test in pair]
        if pairs:
            tests[:] = [test for test in tests if test not in paired]
            pairs.sort(key=lambda pair: pair[0].has(Mod))
            yield _part("neighbourhood " + "x".join(str(a.subject + b.subject + 1) for a, b in pairs), *paired)

    def _take_ranges(self, tests: list[Boolean]) -> Iterator[Part]:
        """Tests that compare the position on one axis with a limit that the other axis looks up."""
        for axis, other, names in ((self.key, self.query, ("key", "query")), (self.query, self.key, ("query", "key"))):
            limits = {
                test: (sign, limit)
                for test, sign in itertools.product(tests, (1, -1))
                if isinstance(test, NonNegative) and self._is_mixed(test)
                if axis not in axes_in(limit := algebra.expanded(test.subject - sign * axis))
                if any(other in axes_in(load) for load in limit.atoms(Load))
            }
            if not limits:
                continue
            tests[:] = [test for test in tests if test not in limits]
            words = "{} range per {}".format(*names)
            if len(limits) == 1 and axis == self.key:
                ((sign, limit),) = limits.values()
                is_nested = any(index.has(Load) for load in limit.atoms(Load) for index in load.indices)
                words = "causal by position" if sign < 0 else "from the document's start" if is_nested else words
            yield _part(words, *limits)

    def _test(self, test: Boolean, within_causal: bool) -> str:
        axes = axes_in(test)
        if test is FALSE:
            return "nothing visible"
        if test.has(BlockTable):
            return "listed blocks"
        if self.query not in axes:
            return "key padding" if self.key in axes else "whole rows"
        if self.key not in axes:
            return "query padding"
        if isinstance(test, Or):
            return self._any_of(test, within_causal)
        if tables := list(filter(self._is_mixed, test.atoms(Load))):
            indices = [index for table in tables for index in table.indices if self.key in axes_in(index)]
            return "block table" if all(index.has(Floor) for index in indices) else "dense mask"
        if isinstance(test, Not) and test.args[0] == algebra.equal(self.query, self.key):
            return "no diagonal"
        named = self._equation(test) if isinstance(test, IsZero) else self._ordering(test)
        return named or _formula(test, "custom pattern")

    def _compared(self, difference: sympy.Expr) -> sympy.Expr | None:
        """f(query), if the difference is f(query) - f(key)."""
        own = sympy.Add(*(part for part in algebra.summands(difference) if self.key not in axes_in(part)))
        return own if algebra.expanded(own - own.xreplace({self.query: self.key}) - difference) == 0 else None

    def _equation(self, test: IsZero) -> str | None:
        subject = test.subject
        distance = {self.query - self.key, self.key - self.query}
        if isinstance(subject, Mod) and isinstance(gap := subject.args[0], Max) and set(gap.args) == distance:
            return f"dilation {_number(subject.args[1])}"
        if (compared := self._compared(subject)) is None:
            is_lookup = all(part.has(Load) and not self._is_mixed(part) for part in algebra.summands(subject))
            return "matching ids" if is_lookup else None
        core = compared.as_coeff_Mul()[1]
        if core.has(Load):
            return "packed documents"
        if isinstance(core, Floor | Mod) and self._is_position(core.args[0]):
            return f"{'chunks of' if isinstance(core, Floor) else 'dilation'} {_number(core.args[1])}"
        return "diagonal" if core == self.query else None

    def _ordering(self, test: Boolean) -> str | None:
        if not isinstance(test, NonNegative):
            return None
        difference, strict = test.difference()
        if (compared := self._compared(difference)) is None:
            return None
        if isinstance(compared, Floor) and self._is_position(compared.args[0]):
            return f"{'earlier' if strict else 'causal by'} chunks of {_number(compared.args[1])}"
        if isinstance(compared, Mod) and self._is_position(compared.args[0]) and not strict:
            return f"causal within {_number(compared.args[1])}"
        if not compared.has(Load):
            return None
        if self.query in algebra.summands(compared) and not strict:
            return "causal within documents"
        return "causal by position" if isinstance(compared, Load) and not strict else "ordered by position"

    def _any_of(self, test: Or, within_causal: bool) -> str:
        options = list(test.args)
        single = [x for x in options if not self._is_mixed(x)]
        twins = {x: twin for x in single if (twin := x.xreplace({self.key: self.query})) != x and twin in single}
        extras = [self._tokens(x, "global token", "global tokens") for x in twins]
        extras += [self._chosen(x) for x in single if x not in twins and x not in twins.values()]
        regions = [[part.words for part in self.all_of(x, within_causal)] for x in options if x not in single]
        if regions == [["causal"]] and len(extras) == 1 and _leading(single[0], self.key) is not None and not twins:
            return f"prefix-LM ({extras[0]})"
        regions.sort(key=len)
        texts = [words[0] if len(words) == 1 else f"({' and '.join(words)})" for words in regions]
        if len(text := " or ".join([*texts, *extras])) <= _LONGEST_UNION:
            return text
        kinds = self._kinds(test)
        summary = f"union of {len(options)} regions"
        return f"{summary} ({'; '.join(kinds)})" if 0 < len(kinds) <= _MOST_KINDS else summary

    def _kinds(self, test: Or) -> list[str]:
        """What the regions of a long union do to pairs of tokens, without where each lies."""
        conditions = map(algebra.conjuncts, test.args)
        regions = (And(*(x for x in tests if self._is_mixed(x) and not isinstance(x, Or))) for tests in conditions)
        reader = _Reader(self.query, self.key, in_region=True)
        return sorted({part.words for region in regions for part in reader.all_of(region, False)})

    def _chosen(self, test: Boolean) -> str:
        if self.key in axes_in(test):
            return self._tokens(test, "first key", "keys")
        return self._tokens(test, "first query", "queries") if self.query in axes_in(test) else "whole rows"

    def _tokens(self, test: Boolean, one: str, several: str) -> str:
        count = _leading(test, self.key if self.key in axes_in(test) else self.query)
        if count is None:
            return several if several.startswith("global") else f"chosen {several}"
        return one if count == 1 else f"{'' if several.startswith('global') else 'first '}{_number(count)} {several}"


def _leading(test: Boolean, axis: Axis) -> sympy.Expr | None:
    """n, if the test is `axis < n`."""
    count = algebra.expanded(test.subject + axis + 1) if isinstance(test, NonNegative) else axis
    return None if axis in axes_in(count) else count


def _bias_words(bias: Term, query: Axis, key: Axis) -> str:
    if query not in axes_in(bias):
        return "key bias" if key in axes_in(bias) else "constant bias"
    if key not in axes_in(bias):
        return "query bias"
    return "relative bias" if by_distance(bias, query, key) else "dense bias"


def _number(term: sympy.Expr) -> str:
    return _formula(algebra.expanded(term), "n")


def _formula(term: Term, otherwise: str) -> str:
    text = written(term.subject if isinstance(term, Holds) else term)
    return text if len(text) <= _LONGEST_FORMULA else otherwise
