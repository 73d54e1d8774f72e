"""A graph as readable Python at one step of its rewriting."""

import difflib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from torch.fx import GraphModule


@dataclass(frozen=True)
class Stage:
    name: str
    about: str
    code: str
    earlier: str | None = None  # the code that this step started from

    @functools.cached_property
    def diff(self) -> list[str]:
        """One node more renumbers all later ones, so lines that differ only in that count as equal."""
        if self.earlier is None:
            return []
        before, after = (list(filter(None, code.splitlines())) for code in (self.earlier, self.code))
        unnumbered = ([re.sub(r"(?<=\w)_\d+\b", "", line) for line in lines] for lines in (before, after))
        return list(_hunks(before, after, *unnumbered)) or list(_hunks(before, after, before, after))


def _hunks(before: list[str], after: list[str], old_keys: list[str], new_keys: list[str]) -> Iterator[str]:
    for hunk in difflib.SequenceMatcher(None, old_keys, new_keys).get_grouped_opcodes(2):
        yield "@@"
        for kind, old, old_end, new, new_end in hunk:
            yield from (f"-{line}" for line in before[old:old_end] if kind != "equal")
            yield from (f"{' ' if kind == 'equal' else '+'}{line}" for line in after[new:new_end])


def code_of(module: GraphModule) -> str:
    """With subgraphs and mod bodies, and without the `x = None` that frees each value and would blur a diff."""
    code = module.print_readable(print_output=False)
    code = re.sub(r"(?m)^(?! *#)(.*?);  (?:\w+ = )+None$", r"\1", code)
    return re.sub(r"(?m)^( *class )<(\w+)>", r"\1\2", re.sub(r"(?m) +$", "", code)).strip() + "\n"
