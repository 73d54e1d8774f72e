"""Defines attnpass's operators. A graph that held a plain Python function would bypass the compile caches."""

from collections.abc import Callable
from typing import Any

import torch

from attnpass.compat import OpOverload

LIBRARY = torch.library.Library("attnpass", "FRAGMENT")


def _declared(schema: str, tags: tuple[torch.Tag, ...] = ()) -> OpOverload:
    LIBRARY.define(schema, tags=tags)
    op: OpOverload = getattr(torch.ops.attnpass, schema.partition("(")[0]).default
    return op


def opaque(
    schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], reads_on_host: bool = False
) -> OpOverload:
    """An operator that compilers call as it is.

    One that `reads_on_host` stays out of captured device graphs, which would not read the values again.
    """
    op = _declared(schema, (torch.Tag.cudagraph_unsafe,) * reads_on_host)
    LIBRARY.impl(op, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=LIBRARY)
    return op


def composite(schema: str, function: Callable[..., Any]) -> OpOverload:
    """Tensor code that compilers trace into, and autograd differentiates."""
    op = _declared(schema)
    LIBRARY.impl(op, function, "CompositeImplicitAutograd")
    return op


def set_gradient(op: OpOverload, backward: Callable[..., Any], save: Callable[..., None] | None = None) -> None:
    torch.library.register_autograd(op, backward, setup_context=save, lib=LIBRARY)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


# A copy that, unlike `clone`, no compiler takes out, fuses, or repeats for backward.
SNAPSHOT = opaque("snapshot(Tensor tensor) -> Tensor", _copy, lambda tensor: tensor.new_empty(tensor.shape))
set_gradient(SNAPSHOT, lambda context, grad: grad)
