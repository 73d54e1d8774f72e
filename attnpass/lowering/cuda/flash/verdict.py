"""Checks and times a variant of gpu_flash once on each device, and remembers what came of it."""

import functools
import itertools
import math
import threading
import time
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from attnpass.errors import AttnpassWarning, Declined
from attnpass.lowering import cache
from attnpass.lowering.cuda.flash import trials
from attnpass.lowering.cuda.flash.variant import Tiling, Variant, candidates

SECONDS_TO_TUNE = 10  # after which no further tiling is compiled
_LONG, _SHORT = 4096, 128  # tokens at which a call waits for the GPU, and for the host
_CLEARLY = 0.96  # a smaller gain may be noise
_one_at_a_time = threading.Lock()
_warned_of: set[str] = set()


@dataclass(frozen=True)
class Tuning:
    tilings: tuple[int, ...]  # of the three kernels, end to end
    # What the host's work costs, as the scores that SDPA gets through in the same time.
    launch_cost: float = 0
    plan_cost: float = 0
    is_slower: bool = False  # than SDPA on the GPU, though half of the scores were hidden

    @classmethod
    def default(cls, variant: Variant) -> "Tuning":
        return cls(_flat([options[0] for options in candidates(variant)]))


def on_device(variant: Variant, backward: bool, device: torch.device) -> Tuning:
    """Raises Declined if the variant is wrong there, or does not run."""
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        raise Declined("The kernel needs an NVIDIA GPU from Ampere on.")
    return remembered(variant, backward, device, torch.cuda.get_device_name(device))


def remembered(variant: Variant, backward: bool, device: torch.device, device_name: str) -> Tuning:
    file = _file(variant, backward, device_name)
    with _one_at_a_time, cache.alone(file):
        try:
            found = _verdict(file, variant, backward, device)
        except torch.OutOfMemoryError as error:  # which says nothing of the kernel, and is not remembered
            found = f"There was no memory to check the kernel ({str(error).partition('.')[0]})."
    if isinstance(found, Tuning):
        return found
    if found not in _warned_of:
        _warned_of.add(found)
        warnings.warn(f"attnpass does not use gpu_flash here. {found}", AttnpassWarning, stacklevel=2)
    raise Declined(found)


def _file(variant: Variant, backward: bool, device_name: str) -> Path:
    import triton

    facts = variant, backward, device_name, triton.__version__
    return cache.verdict_file("gpu_flash", facts, Path(__file__).parent.glob("*.py"))


@functools.cache
def _verdict(file: Path, variant: Variant, backward: bool, device: torch.device) -> Tuning | str:
    if (stored := cache.read_verdict(file)) is not None:
        return stored if isinstance(stored, str) else Tuning(**stored | {"tilings": tuple(stored["tilings"])})
    found: Tuning | str
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            found = _tuned(variant, backward, device)
            trials.check(variant, backward, device, found.tilings)
    except torch.OutOfMemoryError:
        raise
    except trials.WrongValue as error:
        found = f"It failed its check on this device: {error}"
    except Exception as error:  # such as a missing compiler, which the user may mend, so it is not stored
        return f"It does not run on this device ({type(error).__name__}: {str(error).strip()[-200:]})."
    cache.write_verdict(file, found if isinstance(found, str) else asdict(found))
    return found


def _flat(tilings: list[Tiling]) -> tuple[int, ...]:
    return tuple(number for tiling in tilings for number in tiling)


def _tuned(variant: Variant, backward: bool, device: torch.device) -> Tuning:
    """Tries each kernel's tilings in turn, and then times the best ones against SDPA."""
    from triton.runtime.errors import OutOfResources

    race = trials.Race(variant, backward, device, _LONG)
    options = [list(x) for x in candidates(variant)]
    chosen = [x.pop(0) for x in options]

    def seconds(tilings: list[Tiling]) -> float:
        try:
            return cache.seconds(functools.partial(race.ours, _flat(tilings), backward), device)
        except OutOfResources:
            return math.inf

    if (best := seconds(chosen)) == math.inf:
        chosen = [x[-1] for x in candidates(variant)]
        best = seconds(chosen)
    deadline = time.monotonic() + SECONDS_TO_TUNE
    for rank, kernel in itertools.product(range(2), range(3 if backward else 1)):
        if rank < len(options[kernel]) and time.monotonic() < deadline:
            tried = [*chosen[:kernel], options[kernel][rank], *chosen[kernel + 1 :]]
            if (taken := seconds(tried)) < _CLEARLY * best:
                best, chosen = taken, tried
    tilings, short = _flat(chosen), trials.Race(variant, backward, device, _SHORT)
    ours, launch = (cache.seconds(functools.partial(x.ours, tilings), device) for x in (race, short))
    sdpa, plan = cache.seconds(race.sdpa, device), cache.seconds(short.plan, device)
    return Tuning(tilings, launch / sdpa * race.scores, plan / sdpa * race.scores, ours > sdpa)
