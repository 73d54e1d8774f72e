"""Runs the cells in a child process, so that a segmentation fault, a hang or a broken device costs one cell."""

import contextlib
import importlib
import multiprocessing
import os
import runpy
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection

from attnpass.errors import AttnpassWarning, ConfigError
from attnpass.selfcheck import cells, machine
from attnpass.selfcheck.cells import Outcome, Verdict

Cell = tuple[str, str]  # a case and a kernel
_STARTUP_SECONDS, _SHUTDOWN_SECONDS = 300, 10


@dataclass(frozen=True)
class Job:
    device: str | None  # a new process cannot unpickle a device whose package it has yet to import
    compiler: str | None
    imports: tuple[str, ...]
    timeout: float  # seconds for one cell


def load(imports: Sequence[str]) -> None:
    """Run the user's modules, which register their passes and kernels."""
    for name in imports:
        is_file = name.endswith(".py")
        # As `python file.py` and `python -m module` do. A console script has neither on its path.
        sys.path.insert(0, os.path.dirname(os.path.abspath(name)) if is_file else os.getcwd())
        try:
            runpy.run_path(name) if is_file else importlib.import_module(name)
        except (Exception, SystemExit) as error:  # the exit status would otherwise read as the check's verdict
            frames = [x for x in traceback.extract_tb(error.__traceback__) if x.name == "<module>"]
            place = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
            raise ConfigError(f"Cannot import {name}: {type(error).__name__}: {error}{place}") from error


def outcomes(job: Job, wanted: Sequence[Cell]) -> Iterator[tuple[Cell, Outcome]]:
    pending = list(wanted)
    while pending:
        with _worker(job, pending) as (process, pipe):
            # The imports do not count towards a cell's time, and if they fail, another process would fare no better.
            start, still_serving = _next(process, pipe, _STARTUP_SECONDS)
            if not still_serving:
                failure = Outcome(Verdict.CRASHED, f"The check could not start. {start.reason}")
                yield from ((cell, failure) for cell in pending)
                return
            while pending:
                outcome, still_serving = _next(process, pipe, job.timeout)
                yield pending.pop(0), outcome
                if not still_serving:
                    break


@contextlib.contextmanager
def _worker(job: Job, pending: Sequence[Cell]) -> Iterator[tuple[multiprocessing.process.BaseProcess, Connection]]:
    context = multiprocessing.get_context("spawn")  # a device cannot be used again after a fork
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(job, list(pending), theirs))
    process.start()
    theirs.close()
    try:
        yield process, ours
        process.join(_SHUTDOWN_SECONDS)
    finally:
        process.kill()
        process.join()
        ours.close()


def _next(process: multiprocessing.process.BaseProcess, pipe: Connection, timeout: float) -> tuple[Outcome, bool]:
    if not pipe.poll(timeout):
        process.kill()
        return Outcome(Verdict.CRASHED, f"It gave no result within {timeout:g} seconds."), False
    try:
        answer: tuple[Outcome, bool] = pipe.recv()
    except EOFError:
        process.join(_SHUTDOWN_SECONDS)
        code = process.exitcode or 0
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
        return Outcome(Verdict.CRASHED, f"The process ended with {how}."), False
    return answer


def _serve(job: Job, pending: Sequence[Cell], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent prints what it has, and ends this process
    os.dup2(2, 1)  # stdout is for the table alone
    warnings.simplefilter("ignore")
    warnings.simplefilter("once", AttnpassWarning)
    load(job.imports)
    device = machine.device_named(job.device)
    machine.select(device)
    pipe.send((Outcome(Verdict.OK), True))
    for case, kernel in pending:
        outcome = cells.run(case, kernel, device, job.compiler)
        # After an illegal memory access, CUDA fails every later call of the process.
        usable = outcome.verdict != Verdict.CRASHED or machine.fault_of(device) is None
        pipe.send((outcome, usable))
        if not usable:
            return
