"""Keeps plans from one call to the next, while the user promises that masks do not change."""

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnpass import compat
from attnpass.graph import operators

MAX_PLANS, MAX_BYTES = 64, 512 << 20


@dataclass
class _Entry:
    signature: Hashable
    sources: Sequence[Tensor]  # held, so that no other mask can take their place in memory
    operands: Sequence[Tensor] | None  # copies, if they are on the host, where comparing them costs no sync
    plan: Any

    @property
    def size(self) -> int:
        held = [*self.sources, *(self.operands or ()), *compat.tree_leaves(self.plan)]
        return sum(x.untyped_storage().nbytes() for x in held)


class _Store:
    """The plans of one `reuse_plans` block, the most recently used first."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []

    def plan(
        self, signature: Hashable, sources: Sequence[Tensor], operands: list[Tensor], make: Callable[[], Any]
    ) -> Any:
        alike = [entry for entry in self.entries if entry.signature == signature]
        entry = next((x for x in alike if sources and all(map(_same_memory, x.sources, sources))), None)
        on_host = all(x.is_cpu for x in operands)
        if entry is None and on_host:
            # Models often build an equal mask anew in each step.
            entry = next(
                (x for x in alike if x.operands is not None and all(map(torch.equal, x.operands, operands))), None
            )
            if entry is not None:
                entry.sources = sources
        if entry is None and not (sources or on_host):
            return make()
        entry = entry or _Entry(signature, sources, [x.clone() for x in operands] if on_host else None, make())
        self._keep(entry)
        # Compiled code may reuse an operator's result as scratch memory.
        return compat.tree_map(torch.clone, entry.plan)

    def _keep(self, newest: _Entry) -> None:
        if self.entries and self.entries[0] is newest:
            return
        self.entries = [newest, *(entry for entry in self.entries if entry is not newest)][:MAX_PLANS]
        while sum(entry.size for entry in self.entries) > MAX_BYTES:
            self.entries.pop()


def _same_memory(a: Tensor, b: Tensor) -> bool:
    return _placement(a) == _placement(b)


def _placement(x: Tensor) -> tuple[Any, ...]:
    return compat.storage_key(x), x.storage_offset(), x.shape, x.stride(), x.dtype


_store: contextvars.ContextVar[_Store | None] = contextvars.ContextVar("attnpass_plans", default=None)


@contextlib.contextmanager
def reuse_plans() -> Iterator[None]:
    """Plan each mask once for the whole block. You promise that no mask tensor changes its values inside it."""
    store = _Store()
    token = _store.set(store)
    try:
        yield
    finally:
        _store.reset(token)
        store.entries.clear()  # a task started inside the block has a copy of the context


def is_reusable(op: compat.OpOverload) -> bool:
    return op.name().endswith("_reusable")


def reusable(plan: compat.OpOverload) -> compat.OpOverload:
    """An operator like `plan` that looks in the store first. It takes three more arguments in front.

    `formula` and `numbers` say how the mask is made from `sources`, which are inputs of the compiled graph,
    or none if the mask also depends on something else.
    """
    name, schema = plan.__name__.partition(".")[0] + "_reusable", compat.schema_text(plan).partition("(")[2]

    def run(formula: str, numbers: list[int], sources: list[Tensor], *arguments: Any) -> Any:
        if (store := _store.get()) is None:
            return plan(*arguments)
        leaves = compat.tree_leaves(arguments)
        outline = tuple((x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in leaves)
        operands = [x for x in leaves if isinstance(x, Tensor)]
        signature = name, formula, tuple(numbers), len(sources), outline
        return store.plan(signature, sources, operands, lambda: plan(*arguments))

    schema = f"{name}(str formula, SymInt[] numbers, Tensor[] sources, {schema}"
    return operators.opaque(schema, run, lambda *arguments: plan(*arguments[3:]), reads_on_host=True)
