"""Times rivals in turns, so that a slow spell of the machine hits them alike."""

import statistics
import time

import torch


def compiled(function, backend, **options):
    """A compilation of its own, with static shapes, however often `function` has been compiled before."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
    return torch.compile(function, backend=backend, dynamic=False, **options)


def race(rivals, seconds=3.0, wait=lambda: None):
    """The median milliseconds of each named call. Short calls are timed in batches, which `wait` ends."""
    batches = {}
    for name, call in rivals.items():
        _timed(call, 1, wait)
        batches[name] = max(1, round(min(0.02, seconds / 20) / _timed(call, 1, wait)))
    samples = {name: [] for name in rivals}
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(samples[name]) < 5:
        for name, call in rivals.items():
            samples[name].append(_timed(call, batches[name], wait))
    return {name: 1000 * statistics.median(times) for name, times in samples.items()}


def _timed(call, count, wait):
    start = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - start) / count


def ratio(theirs, ours):
    return f"{theirs / ours:.2f}x"
