"""A tiny model of each architecture in a library, and inputs on which it runs.

A library's module has `names()`, `builders(name, attention)` and `guesses(model)`. No config says which sizes go
together or what a model takes, so the last two offer several answers, and the first that runs is used.
"""

import inspect
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

MOST_WEIGHTS, MOST_GUESSES = 130_000_000, 80
Guesses = dict[str, list[Any]]  # for each argument, the values to try. None leaves it out.


class _WithoutLargeDraws(TorchFunctionMode):
    """Drawing weights would take most of the time, and `_redraw` replaces them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in ("normal_", "uniform_", "kaiming_uniform_"):
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.dim() > 1 and tensor.numel() > 2**14:
                return tensor.zero_()
        return function(*args, **kwargs or {})


def _redraw(model: torch.nn.Module) -> None:
    """Fresh models have flat attention and gates of zero, behind which a wrong value would not show."""
    noise = torch.randn(100_003)
    for weight in filter(torch.is_floating_point, model.parameters()):
        drawn = noise.roll(int(torch.randint(len(noise), ()))).repeat(weight.numel() // len(noise) + 1)
        drawn = drawn[: weight.numel()].view(weight.shape)
        if weight.dim() < 2:
            weight.add_(drawn, alpha=0.2)
        elif weight.numel():
            torch.mul(drawn, math.prod(weight.shape[1:]) ** -0.5, out=weight)


def _built(build: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    """Gives up as soon as the weights are too many, before their memory is touched."""
    sizes = []

    def count(module: torch.nn.Module, name: str, weight: torch.Tensor) -> None:
        sizes.append(weight.numel())
        if sum(sizes) > MOST_WEIGHTS:
            raise MemoryError("It stays too large.")

    with torch.nn.modules.module.register_module_parameter_registration_hook(count), _WithoutLargeDraws():
        model = build().float().eval()
    _redraw(model)
    return model


class _Steps(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return function(*args, **kwargs or {})


def _inputs(model: torch.nn.Module, guesses: Guesses) -> dict[str, Any]:
    """Changes one argument at a time, starting from the call that got furthest. Raises that call's error."""
    takes = inspect.signature(model.forward).parameters
    guesses = {name: values for name, values in guesses.items() if name in takes and values}
    waiting, errors = {(0,) * len(guesses): 0}, {}
    while waiting and len(errors) < MOST_GUESSES:
        del waiting[choice := max(waiting, key=waiting.__getitem__)]
        inputs = {name: x[i] for (name, x), i in zip(guesses.items(), choice, strict=True) if x[i] is not None}
        try:
            with _Steps() as steps:
                model(**inputs)
            return inputs
        except Exception as error:
            errors[choice] = steps.count, repr(error)
        for position, values in enumerate(guesses.values()):
            others = ((*choice[:position], i, *choice[position + 1 :]) for i in range(len(values)))
            waiting |= {x: max(steps.count, waiting.get(x, 0)) for x in others if x not in errors}
    raise LookupError(max(errors.values())[1])


@torch.no_grad()
def runnable(library: ModuleType, name: str, attention: str) -> tuple[torch.nn.Module, dict[str, Any]]:
    """Raises LookupError, with what went wrong, if nothing runs."""
    errors = []
    for build in library.builders(name, attention):
        try:
            model = _built(build)
            return model, _inputs(model, library.guesses(model))
        except Exception as error:
            errors.append(str(error)[:200])
    raise LookupError(" | ".join(dict.fromkeys(errors)))
