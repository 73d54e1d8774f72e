"""Surrounds every buffer of an interpreted Triton kernel with guard values."""

import contextlib
import math
from unittest import mock

import torch

MARGIN = 4096  # elements


def _mapped(function, value):
    if isinstance(value, tuple):
        parts = [_mapped(function, x) for x in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return function(value) if isinstance(value, torch.Tensor) else value


def _span(tensor):
    """The memory from a tensor's first element to its last."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((length if tensor.numel() else 0,), (1,))


@contextlib.contextmanager
def guarded():
    """A stray write changes a guard, and a stray read brings a NaN or a wild index into the result."""
    from triton.runtime import interpreter

    run = interpreter.GridExecutor.__call__

    call, patched_for = interpreter.InterpretedFunction.__call__, set()

    def call_inside_kernel(self, *args, **kwargs):
        # Triton patches its language anew in each call, which takes most of the time. Once for each module is enough.
        if self.fn.__module__ in patched_for:
            return self.rewrite()(*args, **kwargs)
        patched_for.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    def between_guards(self, *args, **kwargs):
        moved = []
        patched_for.clear()

        def move(tensor):
            span = _span(tensor)
            guard = math.nan if tensor.is_floating_point() else 1 if tensor.dtype == torch.bool else 1 << 20
            buffer = span.new_full((len(span) + 2 * MARGIN,), guard)
            buffer[MARGIN:-MARGIN] = span
            moved.append((span, buffer, buffer.clone()))
            return buffer.as_strided(tensor.shape, tensor.stride(), MARGIN)

        run(self, *_mapped(move, args), **kwargs)
        for span, buffer, before in moved:
            now, then = (x.view(torch.uint8).view(len(x), -1) for x in (buffer, before))
            assert now[:MARGIN].equal(then[:MARGIN]) and now[-MARGIN:].equal(then[-MARGIN:]), self.fn.__name__
            if not now.equal(then):
                span.data.copy_(buffer[MARGIN:-MARGIN])

    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", between_guards),
        mock.patch.object(interpreter.InterpretedFunction, "__call__", call_inside_kernel),
    ):
        yield
