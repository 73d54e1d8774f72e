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
_LENGTHS = (4096, 2048, 1024, 512, 256)
_one_at_a_time = threading.Lock()
_warned_of: set[str] = set()


@dataclass(frozen=True)
class Tuning:
    tilings: tuple[int, ...]  # of the three kernels, end to end
    pays_from: float = 0  # scores in a call

    @classmethod
    def default(cls, variant: Variant) -> "Tuning":
        return cls(_flat([options[0] for options in candidates(variant)]))


def on_device(variant: Variant, backward: bool, device: torch.device) -> Tuning:
    """Raises Declined if the variant is wrong there, or does not run."""
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        raise Declined("The kernel needs an NVIDIA GPU from Ampere on.")
    return remembered(variant, backward, device, torch.cuda.get_device_name(device))


def remembered(variant: Variant, backward: bool, device: torch.device, device_name: str) -> Tuning:
    with _one_at_a_time:
        try:
            found = _verdict(_file(variant, backward, device_name), variant, backward, device)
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
        return stored if isinstance(stored, str) else Tuning(tuple(stored["tilings"]), stored["pays_from"])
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
    """Tries each kernel's tilings in turn, and then finds from which size on the best ones beat SDPA."""
    from triton.runtime.errors import OutOfResources

    race = trials.Race(variant, backward, device, _LENGTHS[0])
    options = [list(x) for x in candidates(variant)]
    chosen = [x.pop(0) for x in options]

    def seconds(tilings: list[Tiling]) -> float:
        try:
            return cache.seconds(functools.partial(race.ours, _flat(tilings)), device)
        except OutOfResources:
            return math.inf

    if (best := seconds(chosen)) == math.inf:
        chosen = [x[-1] for x in candidates(variant)]
        best = seconds(chosen)
    deadline = time.monotonic() + SECONDS_TO_TUNE
    for rank, kernel in itertools.product(range(2), range(3 if backward else 1)):
        if rank < len(options[kernel]) and time.monotonic() < deadline:
            tried = [*chosen[:kernel], options[kernel][rank], *chosen[kernel + 1 :]]
            if (taken := seconds(tried)) < best:
                best, chosen = taken, tried
    # Masks over far more tokens than were timed hide far more, and SDPA would have to build them.
    pays_from = 4 * race.scores
    for length in _LENGTHS:
        race = trials.Race(variant, backward, device, length)
        if cache.seconds(functools.partial(race.ours, _flat(chosen)), device) > cache.seconds(race.sdpa, device):
            break
        pays_from = race.scores
    return Tuning(_flat(chosen), pays_from)
