"""Hands the rewritten graph to the next compiler, and keeps off it what Inductor gets wrong."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node

from attnpass import compat
from attnpass.compat import loops
from attnpass.config import Config
from attnpass.errors import ConfigError
from attnpass.graph.snapshot import SNAPSHOT
from attnpass.lowering.kernel import Target

aten = torch.ops.aten


@torch.library.custom_op("attnpass::pattern_barrier", mutates_args=())
def _pattern_barrier(weights: torch.Tensor) -> torch.Tensor:
    return weights.clone()


_pattern_barrier.register_fake(torch.empty_like)
_BARRIER = torch.ops.attnpass.pattern_barrier.default
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16)


def _raise_barriers(graph: Graph) -> None:
    """Every SDPA pattern runs from a softmax's division on to a product, so an op in between stops them all.

    They change results: they ignore which axis the softmax is over, for one.
    """
    for division in graph.find_nodes(op="call_function", target=aten.div.Tensor):
        if getattr(division.args[0], "target", None) is aten.exp.default:
            with graph.inserting_after(division):
                barrier = graph.call_function(_BARRIER, (division,))
            barrier.meta.update(division.meta)
            division.replace_all_uses_with(barrier, delete_user_cb=lambda user: user.target is not _BARRIER)


def _lower_barriers(graph: Graph) -> None:
    for barrier in graph.find_nodes(op="call_function", target=_BARRIER):
        barrier.replace_all_uses_with(barrier.args[0])
        graph.erase_node(barrier)


def _comes_from_positions(node: Node) -> bool:
    """Whether a value is computed from aranges and sizes alone."""
    pending, seen = [node], {node}
    while pending:
        current = pending.pop()
        if current.op != "call_function" and isinstance(current.meta.get("val"), torch.Tensor):
            return False
        earlier = set(current.all_input_nodes) - seen
        pending += earlier
        seen |= earlier
    return True


def _may_wrap(node: Node) -> bool:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or not value.dim():
        return False
    if node.target is torch.ops.prims.convert_element_type.default and value.dtype in _NARROW_INTEGERS:
        return node.all_input_nodes[0].meta["val"].dtype in (torch.int32, torch.int64)
    factors = (user.args[1] for user in node.users if user.target is aten.mul.Tensor)
    summands = (user.args[1] for user in node.users if user.target in (aten.add.Tensor, aten.sub.Tensor))
    large = [(factors, 32), (summands, 62)]
    return value.dtype == torch.int64 and any(isinstance(x, int) and abs(x) >> bits for xs, bits in large for x in xs)


def _store_wrapping_positions(graph: Graph) -> None:
    """Inductor computes positions from its loop counters. There uint8 does not wrap, and a hash overflows the loop."""
    _store(graph, [node for node in graph.nodes if _may_wrap(node) and _comes_from_positions(node)])


def _store_all_positions(graph: Graph) -> None:
    """In the place of `loops.split_only_evenly`: no loop is split for a quotient of values that are read from memory."""
    _store(graph, graph.find_nodes(op="call_function", target=torch.ops.prims.iota.default))


def _store(graph: Graph, nodes: list[Node]) -> None:
    for node in nodes:
        with graph.inserting_after(node):
            stored = graph.call_function(SNAPSHOT, (node,))
        value = node.meta["val"]
        with value.fake_mode:
            stored.meta["val"] = value.new_empty(value.shape)
        node.replace_all_uses_with(stored, delete_user_cb=lambda user: user.target is not SNAPSHOT)


@functools.cache
def _source_hash() -> str:
    """Our operators appear in Inductor's cache keys by name only, so their code goes in through the hooks."""
    files = sorted(path for pattern in ("*.py", "*.h", "*.cpp") for path in Path(__file__).parent.rglob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


class Hook(compat.CustomGraphPass):
    """Runs `steps` in order, as one of Inductor's custom passes."""

    def __init__(self, *steps: Callable[[Graph], object]) -> None:
        self.steps = steps

    def __call__(self, graph: Graph) -> None:
        for step in self.steps:
            step(graph)

    def uuid(self) -> Any:
        def identity(step: Any) -> Any:
            if isinstance(step, compat.CustomGraphPass):
                return step.uuid()
            return step.__qualname__ if str(getattr(step, "__module__", "")).startswith("attnpass.") else None

        # A user's hook without an identity switches the caches off, as it does in stock torch.compile.
        identities = [identity(step) for step in self.steps]
        return None if None in identities else repr((_source_hash(), identities))


def _users_hooks(name: str, config: Config) -> list[Callable[[Graph], object]]:
    hooks = compat.inductor_setting(name, config.inductor)
    return list(hooks) if isinstance(hooks, list | tuple) else [hooks] if hooks else []


def _compiling_ours() -> bool:
    return isinstance(compat.inductor_setting("joint_custom_pre_pass", {}), Hook)


def notes() -> list[str]:
    """For the report: what attnpass does the slow way in this torch."""
    reason = loops.obstacle()
    return [f"Positions are stored in memory, as the repair of Inductor's loops is off. {reason}"] if reason else []


def next_compiler(config: Config, mode: str | None, target: Target, name: str | None) -> compat.Compiler:
    name = name or target.default_compiler()
    if name == "attnpass":
        raise ConfigError("Option 'compiler' names what runs after attnpass, so it cannot be attnpass itself.")
    if name != "inductor":
        return compat.named_compiler(name)
    stores = [_store_wrapping_positions]
    if loops.obstacle():
        stores.append(_store_all_positions)
    else:
        loops.split_only_evenly(_compiling_ours)
    before, after = "joint_custom_pre_pass", "joint_custom_post_pass"
    hooks = {
        before: Hook(*_users_hooks(before, config), _raise_barriers),
        after: Hook(_lower_barriers, *stores, *_users_hooks(after, config)),
    }
    if target.after_decompositions:
        last = "post_grad_custom_post_pass"
        hooks[last] = Hook(*_users_hooks(last, config), *target.after_decompositions)
    try:
        return compat.inductor(mode, {**config.inductor, **hooks})
    except RuntimeError as error:
        raise ConfigError(str(error)) from error
