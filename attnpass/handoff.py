"""Hands the rewritten graph to the next compiler, and keeps off it what Inductor gets wrong."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node

from attnpass import compat
from attnpass.compat.loops import split_only_evenly
from attnpass.config import Config
from attnpass.errors import ConfigError
from attnpass.lowering.kernel import Target

aten = torch.ops.aten


@torch.library.custom_op("attnpass::pattern_barrier", mutates_args=())
def _pattern_barrier(weights: torch.Tensor) -> torch.Tensor:
    return weights.clone()


_pattern_barrier.register_fake(torch.empty_like)
_BARRIER = torch.ops.attnpass.pattern_barrier.default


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


def _store_hashed_positions(graph: Graph) -> None:
    """Inductor would multiply a C++ loop's counter by a hash's constant. That overflows, and the loop never ends."""
    for product in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        positions, factor = product.args[:2]
        if not (isinstance(positions, Node) and isinstance(factor, int) and abs(factor) >> 32):
            continue
        value = positions.meta["val"]
        if isinstance(value, torch.Tensor) and value.is_cpu and value.dtype == torch.int64 and value.dim():
            with graph.inserting_before(product):
                stored = graph.call_function(torch.ops.attnpass.snapshot.default, (positions,))
            with value.fake_mode:  # type: ignore[attr-defined]
                stored.meta["val"] = value.new_empty(value.shape)
            product.replace_input_with(positions, stored)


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


def next_compiler(config: Config, mode: str | None, target: Target, name: str | None) -> compat.Compiler:
    name = name or target.default_compiler()
    if name == "attnpass":
        raise ConfigError("Option 'compiler' names what runs after attnpass, so it cannot be attnpass itself.")
    if name != "inductor":
        return compat.named_compiler(name)
    split_only_evenly(_compiling_ours)
    before, after = "joint_custom_pre_pass", "joint_custom_post_pass"
    hooks = {
        before: Hook(*_users_hooks(before, config), _raise_barriers),
        after: Hook(_lower_barriers, _store_hashed_positions, *_users_hooks(after, config)),
    }
    if target.after_decompositions:
        last = "post_grad_custom_post_pass"
        hooks[last] = Hook(*_users_hooks(last, config), *target.after_decompositions)
    try:
        return compat.inductor(mode, {**config.inductor, **hooks})
    except RuntimeError as error:
        raise ConfigError(str(error)) from error
