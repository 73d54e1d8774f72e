"""Gives a user's function a name that the `passes` and `kernels` options accept."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar, overload

from attnpass import lowering
from attnpass.errors import ConfigError
from attnpass.extension import kernels
from attnpass.extension.attention import Attention, EditableAttention
from attnpass.extension.edits import Watch, innermost
from attnpass.extension.plain import PLAIN
from attnpass.lowering.kernel import Kernel
from attnpass.passes import BUILT_IN, PASSES, SitePass
from attnpass.site import Site

F = TypeVar("F", bound=Callable[..., Any])
Check = Callable[[Attention], None]
_registered: dict[str, tuple[Callable[..., Any], ...]] = {}


@overload
def register_kernel(function: F, /, *, name: str | None = None, check: Check | None = None) -> F: ...
@overload
def register_kernel(*, name: str | None = None, check: Check | None = None) -> Callable[[F], F]: ...
def register_kernel(function: Any = None, /, *, name: str | None = None, check: Check | None = None) -> Any:
    """Make `function(query, key, value, scale, ...)` a kernel, which runs only where `kernels` lists it.

    It gets the features that it has a parameter for: `mask`, `bias`, `causal`, `groups`, `softcap`, `sinks` and
    `dropout`. A site that needs another is repaired around the function, or declined. `check(attention)` may raise
    `Declined` for further reasons.
    """
    if function is None:
        return functools.partial(register_kernel, name=name, check=check)
    name = _free_name("kernel", function, name)
    if check is not None:
        _require_one_argument(check, f"The check of the kernel {name!r}")
    functions = (function,) if check is None else (function, check)
    kernel = Kernel(name, _summary(function), kernels.UserKernel(name, function, check, _watch(name, functions)).select)
    _enter(name, functions)
    lowering.ADDED[name] = kernel
    return function


@overload
def register_pass(function: F, /, *, name: str | None = None) -> F: ...
@overload
def register_pass(*, name: str | None = None) -> Callable[[F], F]: ...
def register_pass(function: Any = None, /, *, name: str | None = None) -> Any:
    """Make `function(attention)` a pass, which runs only where `passes` lists it.

    It is called once for each site, at compile time, and changes it through the methods of `EditableAttention`.
    """
    if function is None:
        return functools.partial(register_pass, name=name)
    name = _free_name("pass", function, name)
    _require_one_argument(function, f"The pass {name!r}")
    functions = (function,)
    watch = _watch(name, functions)

    def rewrite(site: Site) -> Site | None:
        watch.guard(site)
        return EditableAttention.edited_by(function, site)

    _enter(name, functions)
    PASSES[name] = SitePass(name, _summary(function), exact=False, rewrite=rewrite)
    lowering.ADDED[PLAIN.name] = PLAIN
    return function


def unregister(name: str) -> None:
    """Remove a pass or kernel of your own."""
    if name not in _registered:
        yours = ", ".join(sorted(_registered)) or "none"
        raise ConfigError(f"Unknown registered pass or kernel {name!r}. You have registered: {yours}.")
    for table in (_registered, PASSES, lowering.ADDED):
        table.pop(name, None)
    if len(PASSES) == len(BUILT_IN):
        lowering.ADDED.pop(PLAIN.name, None)


def _enter(name: str, functions: tuple[Callable[..., Any], ...]) -> None:
    if name in _registered:
        unregister(name)
    _registered[name] = functions


def _watch(name: str, functions: tuple[Callable[..., Any], ...]) -> Watch:
    return Watch(name, functions, lambda: _registered.get(name) == functions)


def _free_name(kind: str, function: Any, name: str | None) -> str:
    if not callable(function):
        raise ConfigError(f"register_{kind} takes a function, not {function!r}. A name is given as name=.")
    name = getattr(function, "__name__", None) if name is None else name
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise ConfigError(f"A {kind} needs a name of letters, digits and underscores, not {name!r}. Give one as name=.")
    # The same definition may come again, as when a notebook cell is rerun or a module is reloaded.
    if name in _registered and _definition(_registered[name][0]) != _definition(function):
        owner = _definition(_registered[name][0])
        raise ConfigError(f"The name {name!r} is taken by {owner}. Choose another, or attnpass.unregister({name!r}).")
    if name not in _registered and name in {"default", PLAIN.name, *PASSES, *lowering.kernel_names()}:
        raise ConfigError(f"The name {name!r} is one of attnpass's own. Give another as name=.")
    return name


def _definition(function: Callable[..., Any]) -> str:
    inner = innermost(function)
    return f"{getattr(inner, '__module__', '')}.{getattr(inner, '__qualname__', repr(inner))}"


def _require_one_argument(function: Any, what: str) -> None:
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{what} must be a function of one argument, the attention: {error}") from error


def _summary(function: Callable[..., Any]) -> str:
    return (inspect.getdoc(innermost(function)) or "").partition("\n")[0]
