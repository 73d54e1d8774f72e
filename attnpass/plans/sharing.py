"""Makes each plan once in a call, and tells `reuse_plans` how to know its mask again without reading it."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
from torch.fx import Node

from attnpass import compat
from attnpass.masks.emit import Emitter
from attnpass.masks.lift import Lifter, Origin
from attnpass.masks.terms import Leaf, Term, is_size, leaves_in, symbols_in
from attnpass.plans.reuse import is_reusable


def shared_plan(op: compat.OpOverload, terms: Sequence[Term], arguments: Sequence[Any], emitter: Emitter) -> Node:
    """A call of a plan operator for the mask that `terms` describe. Equal masks have equal arguments, and one call."""

    def plan() -> Node:
        return emitter.call(op, *(_identity(terms, emitter) if is_reusable(op) else ()), *arguments)

    return emitter.builder.shared((op, *compat.tree_leaves(arguments)), plan)


def _identity(terms: Sequence[Term], emitter: Emitter) -> tuple[str, list[sympy.Expr], list[Node]]:
    """The leading arguments of a reusable plan: the terms' form, their sizes and the tensors that they read."""
    whole, lifter = sympy.Tuple(*terms), emitter.lifter
    origins = [origin for leaf in leaves_in(whole) for origin in _origins(leaf, lifter)]
    # Any other tensor lives in memory that the compiled code also uses for other values.
    given = lifter.index.is_root and all(
        origin.node.op == "placeholder" and not lifter.index.writers(origin.node) for origin in origins
    )
    symbols = sorted(symbols_in(whole), key=str)
    form = repr((str(whole), [getattr(symbol, "identity", "") for symbol in symbols]))
    sources = [emitter.call("detach", origin.node) for origin in origins] if given else []
    return hashlib.sha256(form.encode()).hexdigest()[:16], list(filter(is_size, symbols)), sources


def _origins(leaf: Leaf, lifter: Lifter) -> Iterator[Origin]:
    origin = lifter.origins[leaf]
    if isinstance(origin, Origin):
        yield origin
    else:
        for source in origin.inputs:
            yield from _origins(source, lifter)
