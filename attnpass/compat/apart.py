"""Compiles a model for one look at it, clear of the user's own compilations."""

import collections
import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch

from attnpass.compat.names import private

_ISOLATED = {"isolate_recompiles": True} if "isolate_recompiles" in inspect.signature(torch.compile).parameters else {}
_NO_LIMITS = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), 1 << 20)


def modules_of(model: Callable[..., Any]) -> list[torch.nn.Module]:
    """The modules behind a module, one of its methods, or an object such as a pipeline."""
    owner = getattr(model, "__self__", model)
    roots = [owner] if isinstance(owner, torch.nn.Module) else getattr(owner, "__dict__", {}).values()
    return [module for root in roots if isinstance(root, torch.nn.Module) for module in root.modules()]


def is_compiled(model: Callable[..., Any]) -> bool:
    """Whether torch.compile has been applied to it, or to any part."""
    calls = [model, *(call for x in modules_of(model) for call in (x.forward, x._compiled_call_impl))]
    return any(hasattr(call, "_torchdynamo_orig_callable") for call in calls)


@contextlib.contextmanager
def compiled_apart(
    model: Callable[..., Any], backend: Any, options: Mapping[str, Any], only_forward: bool = False
) -> Iterator[Callable[..., Any]]:
    """The model under `backend`, with neither the recompile limit nor the shape history of earlier compilations.

    With `only_forward`, a module's method runs as it is and the module is compiled, as by `module.compile()`.
    """

    def compiled(function: Any) -> Any:
        return torch.compile(function, backend=backend, options=dict(options), **_ISOLATED)  # type: ignore[call-overload]

    history: dict[Any, Any] = collections.defaultdict(private("torch._dynamo.pgo.CodeState"))
    with torch._dynamo.config.patch(_NO_LIMITS), mock.patch("torch._dynamo.pgo._CODE_STATE", history):
        if is_compiled(model):
            with _redirected(backend, options):
                yield model
        elif only_forward:
            owner = modules_of(model)[0]
            with mock.patch.object(owner, "_compiled_call_impl", compiled(owner._call_impl)):
                yield model
        else:
            yield compiled(model)


@contextlib.contextmanager
def _redirected(backend: Any, options: Mapping[str, Any]) -> Iterator[None]:
    """This thread's compiled calls go to `backend`. If that is attnpass, they keep the options that they gave it."""
    frames, thread = private("torch._dynamo.eval_frame"), threading.get_ident()
    contexts: dict[str, Any] = {}
    optimisers: dict[str, Any] = {}
    usual = frames._callback_from_stance

    def callback_for(callback: Any) -> Any:
        theirs = callback = usual(callback)
        while hasattr(theirs, "_torchdynamo_orig_backend"):
            theirs = theirs._torchdynamo_orig_backend
        name = getattr(theirs, "compiler_name", None)
        if threading.get_ident() != thread or name not in ("attnpass", "inductor") or theirs in contexts.values():
            return callback
        keeps = name == getattr(backend, "__name__", None)
        merged = {**(theirs.kwargs.get("options", {}) if keeps else {}), **options}
        if (key := repr((merged, theirs.dynamic))) not in contexts:
            contexts[key] = torch._TorchCompileWrapper(backend, None, merged, theirs.dynamic)
            optimisers[key] = torch._dynamo.optimize(contexts[key], dynamic=theirs.dynamic, **_ISOLATED)
        if _ISOLATED:  # the compiled call that asks puts its own region back when it returns
            frames.set_eval_frame_isolate_recompiles_id(optimisers[key]._isolate_recompiles_id)
        return optimisers[key].callback

    with mock.patch.object(frames, "_callback_from_stance", callback_for):
        yield


def unlimited(function: Callable[..., Any], backend: Any, options: Mapping[str, Any]) -> Callable[..., Any]:
    """torch.compile for a function of ours that serves every caller, and so may compile any number of times."""
    context: Any = torch._dynamo.optimize(torch._TorchCompileWrapper(backend, None, dict(options), None))
    usual = context.callback

    def without_limits(*args: Any, **kwargs: Any) -> Any:
        with torch._dynamo.config.patch(_NO_LIMITS):
            return usual(*args, **kwargs)

    without_limits._torchdynamo_orig_backend = usual  # type: ignore[attr-defined]
    context.callback = without_limits
    compiled: Callable[..., Any] = context(function)
    return compiled
