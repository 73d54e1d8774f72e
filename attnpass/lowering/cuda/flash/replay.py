"""Starts kernels, and repeats a call's launches without the Python that led to them.

Working out the arguments, and Triton's search for the compiled kernel, take longer than a small call does on the GPU.
"""

import contextvars
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnpass import compat

MAX_RECORDINGS = 256
Function = Callable[..., tuple[Tensor, ...]]
_ALLOCATIONS = torch.ops.aten.new_empty.default, torch.ops.aten.empty.memory_format
_recorder: contextvars.ContextVar["_Recorder | None"] = contextvars.ContextVar("attnpass_recorder", default=None)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **settings: int) -> None:
    # Fused with the scale, the subtraction of a row's highest score would leave a rest, which may overflow.
    start = functools.partial(kernel[grid], enable_fp_fusion=False, **settings)
    if (recorder := _recorder.get()) is None:
        start(*arguments)
        return
    recorder.is_paused = True  # Triton's interpreter runs on tensor ops, and compiles nothing
    compiled, recorder.is_paused = start(*arguments), False
    recorder.launches.append((start if compiled is None else compiled[(*grid, 1, 1)[:3]], arguments))


def replayed(function: Function) -> Function:
    """`function` reads no value on the host. It is recorded if all that it does is allocate, view and `launch`."""
    recordings: dict[Hashable, _Recording | None] = {}

    @functools.wraps(function)
    def call(*arguments: Any) -> tuple[Tensor, ...]:
        tensors: list[Tensor] = []
        signature = _signature(arguments, tensors), (device := tensors[0].device)
        with torch.cuda.device_of(tensors[0]):
            if (recording := recordings.get(signature)) is not None:
                return recording.run(tensors, device)
            if signature in recordings:
                return function(*arguments)
            results, recording = _recorded(function, arguments)
        if len(recordings) >= MAX_RECORDINGS:
            recordings.clear()
        recordings[signature] = recording
        return results

    return call


def _signature(arguments: Sequence[Any], tensors: list[Tensor]) -> Hashable:
    """All that decides the launches. The tensors are added to `tensors`."""
    facts: list[Any] = []
    for x in arguments:
        if type(x) is list:
            facts.append(tuple(x) if x and type(x[0]) is int else _signature(x, tensors))
        elif not isinstance(x, Tensor):
            facts.append(x)
        else:
            tensors.append(x)
            facts += x.shape, x.stride(), x.dtype, x.data_ptr() % 16
    return tuple(facts)


class _Recorder(compat.TorchDispatchMode):
    """Knows for each tensor in which input or allocation it starts."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.tensors, self.launches, self.is_whole = list(inputs), list[tuple[Any, tuple[Any, ...]]](), True
        self.is_paused = False
        self.origins = {id(x): (position, x) for position, x in enumerate(inputs)}  # held, so that no id is used twice

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if self.is_paused:
            return result
        if op in _ALLOCATIONS:
            self.origins[id(result)] = len(self.tensors), result
            self.tensors.append(result)
        elif op.is_view and id(args[0]) in self.origins and getattr(result, "data_ptr", int)() == args[0].data_ptr():
            self.origins[id(result)] = self.origins[id(args[0])][0], result
        elif op is not torch.ops.aten.promote_types.default:
            self.is_whole = False
        return result


class _Recording:
    """A call's values lie in one list: inputs, allocations, tuples of other values, and constants."""

    def __init__(self, recorder: _Recorder, inputs: int, results: Sequence[Tensor]) -> None:
        origin = {key: position for key, (position, _) in recorder.origins.items()}
        # A result is allocated as the view of itself that is returned.
        made = dict(enumerate(recorder.tensors)) | {origin[id(x)]: x for x in results}
        self._allocations = [(x.shape, x.stride(), x.dtype) for x in made.values()][inputs:]
        self._constants: list[Any] = []
        self._tuples: list[tuple[type, Callable[[list[Any]], Any]]] = []

        def position(value: Any) -> int:
            if isinstance(value, Tensor):
                return origin[id(value)]
            if isinstance(value, tuple):
                self._tuples.append((type(value), operator.itemgetter(*map(position, value))))
                return len(made) + len(self._tuples) - 1
            self._constants.insert(0, value)
            return -len(self._constants)

        self._launches = [(start, position(arguments)) for start, arguments in recorder.launches]
        self._results = position(tuple(results))
        self._constants[:0] = [None] * len(self._tuples)

    def run(self, values: list[Any], device: torch.device) -> tuple[Tensor, ...]:
        for shape, strides, dtype in self._allocations:
            values.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
        first = len(values)
        values += self._constants
        for position, (kind, items) in enumerate(self._tuples, first):
            values[position] = tuple.__new__(kind, items(values))
        for start, position in self._launches:
            start(*values[position])
        results: tuple[Tensor, ...] = values[self._results]
        return results


def _recorded(function: Function, arguments: Sequence[Any]) -> tuple[tuple[Tensor, ...], _Recording | None]:
    # An argument that is given twice now may be two tensors in a later call.
    arguments, inputs = compat.tree_map(lambda x: x.detach() if isinstance(x, Tensor) else x, arguments), list[Tensor]()
    _signature(arguments, inputs)
    recorder = _Recorder(inputs)
    token = _recorder.set(recorder)
    try:
        with compat.in_this_thread(recorder):
            results = function(*arguments)
    finally:
        _recorder.reset(token)
    used = compat.tree_leaves([results, [arguments for _, arguments in recorder.launches]])
    is_known = all(id(x) in recorder.origins for x in used if isinstance(x, Tensor))
    return results, _Recording(recorder, len(inputs), results) if recorder.is_whole and is_known else None
