"""Runs one kernel on one case, and judges the result."""

import contextlib
import enum
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnpass.backend import Backend
from attnpass.errors import NoKernelError
from attnpass.report.summary import Report
from attnpass.selfcheck.cases import BATCH, CASES, HEAD_SIZE, HEADS, Case
from attnpass.selfcheck.machine import half_dtype

_CPU = torch.device("cpu")
_RESULTS = ("output", "gradient of Q", "gradient of K", "gradient of V")
# A result may be this many times as far from float64 as CPU eager is, or within the floor of its size in bytes.
_TIMES_EAGERS_ERROR = 4
_FLOOR = {4: 1e-4, 2: 4e-3}
_LONGEST_REASON = 300


class Verdict(enum.StrEnum):
    OK = "ok"
    DECLINED = "declined"
    WRONG = "WRONG"
    CRASHED = "crashed"


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    reason: str = ""
    error: float | None = None

    def __str__(self) -> str:
        return self.verdict if self.error is None else f"{self.verdict} {self.error:.1e}"


def run(case_name: str, kernel: str, device: torch.device, compiler: str | None) -> Outcome:
    case = CASES[case_name]
    dtype = half_dtype(device) if case.half else torch.float32
    # Every setting is given, so that the user's config file and environment play no part.
    options = {"kernels": [kernel], "passes": None, "target": None, "config": None, "dump_dir": None, "strict": True}
    try:
        # A rehearsal first: if the kernel declines, the one that takes its place is neither compiled nor run.
        if (reason := _refusal(case, kernel, device, dtype, options)) is not None:
            return Outcome(Verdict.DECLINED, reason)
        report = Report()
        got = _results(_compiled(case, Backend(report), {**options, "compiler": compiler}), case, device, dtype, dtype)
        if [site.kernel for site in report.sites] != [kernel]:
            return Outcome(Verdict.DECLINED, "Another kernel took the site.")
        outcome = _judged(got, *_references(case, dtype))
        if outcome.verdict == Verdict.WRONG and device.type != "cpu" and _equals_eager_on(device, got, case, dtype):
            return Outcome(Verdict.OK, "It equals eager on this device, which differs from eager on the CPU.")
        return outcome
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        return Outcome(Verdict.CRASHED, " ".join(f"{type(cause).__name__}: {cause}".split())[:_LONGEST_REASON])


def _compiled(case: Case, backend: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Tensor]:
    torch.compiler.reset()
    return torch.compile(case.attend, backend=backend, fullgraph=True, dynamic=False, options=options)


class _Rehearsed(Exception):
    """Stops a call once its graph has been lowered."""


def _refusal(case: Case, kernel: str, device: torch.device, dtype: torch.dtype, options: dict[str, Any]) -> str | None:
    report = Report()

    def stop(*inputs: Any) -> None:
        raise _Rehearsed

    def lower_only(graph: torch.fx.GraphModule, inputs: Any, **settings: Any) -> Callable[..., None]:
        Backend(report)(graph, inputs, **settings)
        return stop

    try:
        with contextlib.suppress(_Rehearsed):
            _results(_compiled(case, lower_only, {**options, "compiler": "eager"}), case, device, dtype, dtype)
    except Exception as error:
        if isinstance(getattr(error, "inner_exception", None), NoKernelError):
            return "No kernel of this device takes the site."
        try:
            _results(case.attend, case, device, dtype, dtype)
        except (ValueError, NotImplementedError) as refusal:  # as flex_attention raises for a device that it lacks
            return f"torch itself refuses the case on this device: {refusal}"
        raise
    (site,) = report.sites
    return None if site.kernel == kernel else site.declined[0].removeprefix(f"{kernel}: ")


def _results(
    attend: Callable[..., Tensor], case: Case, device: torch.device, rounded_to: torch.dtype, dtype: torch.dtype
) -> list[Tensor]:
    """The output and the gradients, on the CPU. The inputs are the same numbers on any device and in any `dtype`."""
    generator = torch.Generator().manual_seed(0)
    of_queries, of_keys = (BATCH, HEADS, case.queries, HEAD_SIZE), (BATCH, case.kv_heads, case.keys, HEAD_SIZE)
    *operands, weights = (
        torch.randn(shape, generator=generator).to(rounded_to).to(dtype).to(device)
        for shape in (of_queries, of_keys, of_keys, of_queries)
    )
    out = attend(*(x.requires_grad_(case.gradients) for x in operands), case.data(case.keys, device))
    gradients = torch.autograd.grad(out, operands, weights) if case.gradients else ()
    return [x.detach().cpu() for x in (out, *gradients)]


@functools.lru_cache(maxsize=1)
def _references(case: Case, dtype: torch.dtype) -> list[list[Tensor]]:
    """Eager on the CPU, in float64 and in `dtype`. Not every device has float64."""
    return [_results(case.attend, case, _CPU, dtype, precision) for precision in (torch.float64, dtype)]


def _error(got: Tensor, exact: Tensor) -> float:
    """The largest difference, as a share of the largest value. Infinite if the NaNs are in other places."""
    if got.shape != exact.shape or not torch.equal(got.isnan(), exact.isnan()):
        return math.inf
    return float((got.double() - exact).nan_to_num(0, math.inf, math.inf).abs().max() / exact.nan_to_num(0).abs().max())


def _equals_eager_on(device: torch.device, got: list[Tensor], case: Case, dtype: torch.dtype) -> bool:
    """Devices disagree on empty rows, and a call that attnpass leaves as it was keeps its device's answer."""
    pairs = zip(got, _results(case.attend, case, device, dtype, dtype), strict=True)
    return all(_error(ours, eagers.double()) <= _FLOOR[dtype.itemsize] for ours, eagers in pairs)


def _judged(got: list[Tensor], in_float64: list[Tensor], in_dtype: list[Tensor]) -> Outcome:
    for name, ours, exact, eagers in zip(_RESULTS, got, in_float64, in_dtype, strict=False):
        error, allowed = _error(ours, exact), max(_TIMES_EAGERS_ERROR * _error(eagers, exact), _FLOOR[eagers.itemsize])
        if error == math.inf:
            return Outcome(Verdict.WRONG, f"The {name} differs from eager's in its shape, or in NaN or Inf.", error)
        if error > allowed:
            return Outcome(Verdict.WRONG, f"The error is in the {name}, where {allowed:.1e} is allowed.", error)
    return Outcome(Verdict.OK)
