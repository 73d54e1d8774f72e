"""One model of each family in timm. A family is the models of one source file whose names start with the same word."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import timm
import torch

from benchmarks.tiny import Guesses

_SIZES = "atto femto pico nano xxs tiny xs small medium base".split()  # noqa: SIM905


def _rank(name: str) -> tuple[int, int]:
    """Smaller models first."""
    size = next((i for i, word in enumerate(_SIZES) if word in name), len(_SIZES))
    return size, timm.models.model_entrypoint(name).__code__.co_firstlineno


def names() -> list[str]:
    families: dict[tuple[str, str], str] = {}
    for module in timm.list_modules():
        for name in sorted(timm.list_models(module=module), key=_rank):
            families.setdefault((module, re.split(r"[\d_]", name)[0]), name)
    return list(families.values())


def _build(name: str, is_cut: bool) -> torch.nn.Module:
    model = timm.create_model(name, num_classes=10)
    for path, blocks in list(model.named_modules()) if is_cut else []:
        if path.endswith("blocks") and isinstance(blocks, torch.nn.Sequential | torch.nn.ModuleList):
            shapes = [[x.shape for x in block.parameters()] for block in blocks]
            # Neighbours of one shape often differ in a shift or a window, so two of each stay.
            for i in reversed([i for i, x in enumerate(shapes) if shapes[:i].count(x) > 1]):
                del blocks[i]
    return model


def builders(name: str, attention: str) -> list[Callable[[], torch.nn.Module]]:
    timm.layers.set_fused_attn(attention == "sdpa")
    return [functools.partial(_build, name, is_cut) for is_cut in (True, False)]


def guesses(model: Any) -> Guesses:
    first = next(iter(inspect.signature(model.forward).parameters))
    return {first: [torch.randn(2, 3, 64, 64), torch.randn(1, *model.pretrained_cfg["input_size"])]}
