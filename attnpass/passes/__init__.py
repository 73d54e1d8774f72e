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
    skip_padded_queries,
    undo_repeat_kv,
)
from attnpass.site import Site


@dataclass(frozen=True)
class Pass:
    name: str
    help: str
    rewrite: Callable[[Site], Site | None]
    exact: bool = True  # a pass that changes values runs only if it is listed

    @classmethod
    def of(cls, module: ModuleType) -> "Pass":
        name, summary = module.__name__.rpartition(".")[2], (module.__doc__ or "").partition("\n")[0]
        return cls(name, summary, module.rewrite, getattr(module, "EXACT", True))


# In the order in which they run.
_MODULES = (
    logical_not,
    skip_padded_queries,
    drop_full_mask,
    causal_flag,
    undo_repeat_kv,
    cross_attention_fusion,
    absorb_transposes,
)
PASSES = {p.name: p for p in map(Pass.of, _MODULES)}  # register_pass adds to it
BUILT_IN = tuple(PASSES)
