"""Recompiles after an edit to a user's function. It runs behind Dynamo, so Dynamo's own guards do not cover it."""

import dis
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any

from torch.fx import GraphModule

from attnpass import compat
from attnpass.site import Site

_UNSET = object()
_Reader = Callable[[], Any]


class Watch:
    """Follows the code of `functions`, the variables that they read, and the same for their module's helpers."""

    def __init__(self, name: str, functions: Sequence[Callable[..., Any]], registered: Callable[[], bool]) -> None:
        self._name, self._functions, self._registered = name, functions, registered
        self._guarded: weakref.WeakSet[GraphModule] = weakref.WeakSet()

    def guard(self, site: Site) -> None:
        """Tie the frame that is being compiled to the functions as they are now."""
        graph = site.place.lifter.index.module
        if graph in self._guarded:
            return
        self._guarded.add(graph)
        seen = [(read, read()) for read in _readers(self._functions)]
        compat.recompile_unless(
            lambda: self._registered() and all(_same(read(), value) for read, value in seen),
            f"the attnpass extension {self._name} is unchanged",
        )


def innermost(function: Callable[..., Any]) -> Callable[..., Any]:
    """The definition behind a partial, a bound method or a callable object."""
    while isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "__func__", function)
    is_object = not inspect.isroutine(function) and isinstance(type(function).__call__, FunctionType)
    return type(function).__call__ if is_object else function


def _same(now: Any, then: Any) -> bool:
    return now is then or (type(now) is type(then) and isinstance(now, int | float | str) and now == then)


def _readers(roots: Sequence[Callable[..., Any]]) -> list[_Reader]:
    functions = [x for x in map(innermost, roots) if isinstance(x, FunctionType)]
    readers: list[tuple[str, _Reader]] = []
    assigned: set[str] = set()
    for function in functions:  # grows as helpers are found
        steps = list(_instructions(function.__code__))
        assigned |= {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        variables: list[tuple[str, _Reader]] = [(x, functools.partial(_contents, cell)) for x, cell in cells.items()]
        variables += [(x, functools.partial(function.__globals__.get, x, _UNSET)) for x in names]
        for name, read in variables:
            value = read()
            is_helper = isinstance(value, FunctionType) and (name in cells or value.__globals__ is function.__globals__)
            if is_helper and value not in functions:
                functions.append(value)
        # IPython's autoreload swaps these inside the function object.
        parts = ("__code__", "__defaults__", "__kwdefaults__")
        readers += variables + [(part, functools.partial(getattr, function, part)) for part in parts]
    # A variable that the functions assign themselves, such as a counter, changes without any edit.
    return [read for name, read in readers if name not in assigned]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET
