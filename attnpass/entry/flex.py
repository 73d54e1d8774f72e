"""flex_attention for eager code. Mods are Python, so Dynamo reads them, and the graph goes to the backend."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnpass.backend import backend
from attnpass.compat import apart, flex

_torchs = flex.flex_attention_on_any_device()


def flex_attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch's function of that name, with gradients on every target. Options come from `use` and `set_defaults`."""
    if torch.compiler.is_compiling() or not isinstance(query, Tensor):
        return _torchs(query, key, value, *args, **kwargs)
    return compiled_for(_call, query.device.type)(query, key, value, *args, **kwargs)


def _call(*args: Any, **kwargs: Any) -> Any:
    return _torchs(*args, **kwargs)


@functools.cache
def compiled_for(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    """The CPU's kernels need no compiler after them. Elsewhere a site may stay with Inductor's flex kernel."""
    return apart.unlimited(function, backend, {"compiler": "eager"} if device == "cpu" else {})
