"""The rewrites. A file's name is its name in the `passes` option, and its docstring is its help.

A pass returns the rewritten site, or None if it has nothing to do. It never edits the graph.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

from attnpass.passes import (
    absorb_transposes,
    causal_flag,
    cross_attention_fusion,
    drop_full_mask,
    logical_not,
    undo_repeat_kv,
)
from attnpass.site import Site


@dataclass(frozen=True)
class Pass:
    name: str
    help: str
    rewrite: Callable[[Site], Site | None]

    @classmethod
    def of(cls, module: ModuleType) -> "Pass":
        return cls(module.__name__.rpartition(".")[2], (module.__doc__ or "").partition("\n")[0], module.rewrite)


# In the order in which they run. All of them are exact.
_MODULES = (logical_not, drop_full_mask, causal_flag, undo_repeat_kv, cross_attention_fusion, absorb_transposes)
PASSES = {p.name: p for p in map(Pass.of, _MODULES)}
