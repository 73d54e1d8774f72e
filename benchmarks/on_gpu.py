"""Runs GPU benchmarks whose cases take far longer to compile than to time."""

import argparse
import contextlib
import gc
import multiprocessing
import os
import sys
import threading
import traceback

import torch
from tabulate import tabulate

from benchmarks.timing import race


def parser_for(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="that compile at once")
    return parser


def milliseconds(rivals):
    try:
        return race(rivals, seconds=0.06 * len(rivals), wait=torch.cuda.synchronize)
    finally:
        torch.cuda.empty_cache()


def run(cases, processes):
    """A case is a generator function. It compiles up to a bare `yield`, and then times and yields its rows.

    All processes compile side by side. Then they time one after another, with the GPU and the host to themselves.
    """
    if not torch.cuda.device_count():
        sys.exit("There is no CUDA device.")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    context, processes = multiprocessing.get_context("fork"), min(processes, len(cases))
    shared = len(cases), context.Barrier(processes), context.SimpleQueue()
    numbered = list(enumerate(cases))
    for first in range(processes):
        context.Process(target=_serve, args=(numbered[first::processes], *shared), daemon=True).start()
    rows = dict(shared[2].get() for _ in cases)
    table = [row for number in sorted(rows) for row in rows[number]]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(tabulate(table, headers="keys", tablefmt="github", floatfmt=".3g"))


@contextlib.contextmanager
def _carrying_on():
    try:
        yield
    except Exception:
        traceback.print_exc()


def _wait(barrier):
    with contextlib.suppress(threading.BrokenBarrierError):  # a process that has died holds nobody up for ever
        barrier.wait(timeout=1800)


def _serve(cases, count, barrier, results):
    torch.set_num_threads(1)
    started = {number: case() for number, case in cases}
    for steps in started.values():
        with _carrying_on():
            next(steps)
        torch.cuda.empty_cache()
    _wait(barrier)
    for number in reversed(range(count)):  # so the first case has the memory of all the others
        if number in started:
            rows = []
            with _carrying_on():
                for row in started.pop(number):
                    print(row, file=sys.stderr, flush=True)
                    rows.append(row)
            if not started:
                torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
            results.put((number, rows))
        _wait(barrier)
