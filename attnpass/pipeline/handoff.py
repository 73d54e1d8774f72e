"""Hands the rewritten graph to the next compiler."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.fx import Graph

from attnpass import compat
from attnpass.compat import buffers, fusion, loops
from attnpass.config import Config
from attnpass.errors import ConfigError
from attnpass.lowering.kernel import Target
from attnpass.pipeline import inductor_faults


@functools.cache
def _source_hash() -> str:
    """Our operators appear in Inductor's cache keys by name only, so their code goes in through the hooks."""
    files = sorted(path for pattern in ("*.py", "*.h", "*.cpp") for path in Path(__file__).parents[1].rglob(pattern))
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


def next_compiler(config: Config, mode: str | None, target: Target, name: str) -> compat.Compiler:
    if name == "attnpass":
        raise ConfigError("Option 'compiler' names what runs after attnpass, so it cannot be attnpass itself.")
    if name != "inductor":
        return compat.named_compiler(name)
    stores = [inductor_faults.store_wrapping_positions]
    if loops.obstacle():
        stores.append(inductor_faults.store_all_positions)
    else:
        loops.split_only_evenly(_compiling_ours)
    if inductor_faults.IS_BEFORE_2_13:
        fusion.heed_size_hints(_compiling_ours)
    buffers.reuse_packed_buffers(_compiling_ours)
    before, after = "joint_custom_pre_pass", "joint_custom_post_pass"
    hooks = {
        before: Hook(*_users_hooks(before, config), inductor_faults.raise_barriers),
        after: Hook(inductor_faults.lower_barriers, *stores, *_users_hooks(after, config)),
    }
    if target.after_decompositions:
        last = "post_grad_custom_post_pass"
        hooks[last] = Hook(*_users_hooks(last, config), *target.after_decompositions)
    try:
        return compat.inductor(mode, {**config.inductor, **hooks})
    except RuntimeError as error:
        raise ConfigError(str(error)) from error
