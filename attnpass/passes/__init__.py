"""The rewrites. A file's name is its name in the `passes` option, and its docstring is its help.

A site pass has `rewrite`, which returns the rewritten site or None, and never edits the graph.
A graph pass has `rewrite_graph`, which edits the graph. The sites are then found again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType

from attnpass.graph.builder import Builder
from attnpass.passes import (
    absorb_transposes,
    causal_flag,
    cross_attention_fusion,
    drop_full_mask,
    logical_not,
    skip_padded_queries,
    skip_padded_tokens,
    skip_unread_tokens,
    undo_repeat_kv,
)
from attnpass.passes.outcome import Outcome
from attnpass.site import Site


@dataclass(frozen=True)
class Pass:
    name: str
    help: str
    exact: bool  # a pass that changes values runs only if it is listed


@dataclass(frozen=True)
class SitePass(Pass):
    rewrite: Callable[[Site], Site | None]


@dataclass(frozen=True)
class GraphPass(Pass):
    rewrite: Callable[[Sequence[Site], Builder], Outcome]


def _pass_in(module: ModuleType) -> Pass:
    facts = (
        module.__name__.rpartition(".")[2],
        (module.__doc__ or "").partition("\n")[0],
        getattr(module, "EXACT", True),
    )
    return SitePass(*facts, module.rewrite) if hasattr(module, "rewrite") else GraphPass(*facts, module.rewrite_graph)


# In the order in which they run: first the graph passes, then the site passes.
_MODULES = (
    logical_not,
    skip_padded_tokens,
    skip_unread_tokens,
    skip_padded_queries,
    drop_full_mask,
    causal_flag,
    undo_repeat_kv,
    cross_attention_fusion,
    absorb_transposes,
)
PASSES = {p.name: p for p in map(_pass_in, _MODULES)}  # register_pass adds to it
BUILT_IN = tuple(PASSES)
