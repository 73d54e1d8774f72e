"""Where attnpass keeps what it has built or measured on this machine."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock


def cache_folder() -> Path:
    if chosen := os.environ.get("ATTNPASS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "attnpass"


def verdict_file(name: str, facts: object, sources: Iterable[Path]) -> Path:
    """Where a verdict goes that holds for these facts, these source files and this torch."""
    identity = hashlib.sha256(repr((facts, torch.__version__)).encode())
    for source in sorted(sources):
        identity.update(source.read_bytes())
    return cache_folder() / f"{name}_{identity.hexdigest()[:20]}.json"


def read_verdict(file: Path) -> Any:
    """None if there is none, or a damaged one."""
    with contextlib.suppress(OSError, ValueError):
        return json.loads(file.read_bytes())
    return None


def write_verdict(file: Path, verdict: object) -> None:
    with contextlib.suppress(OSError):  # the next process then measures again
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(verdict))


@contextlib.contextmanager
def alone(file: Path) -> Iterator[None]:
    """Processes that start together would spoil each other's timings, and might come to different verdicts."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(FileLock(file.with_suffix(".lock")))
        yield


def seconds(call: Callable[[], Any], device: torch.device) -> float:
    """By the host's clock, since the cost of a launch counts too."""
    samples = []
    for repeats in (1, 6, 6, 6, 6):  # the first compiles
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        samples.append((time.perf_counter() - start) / repeats)
    return min(samples[1:])
