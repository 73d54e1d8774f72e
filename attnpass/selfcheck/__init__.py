"""`attnpass selfcheck`: each kernel of a device against eager, as a table to paste into a bug report."""

import collections
import contextlib
import sys
from collections.abc import Mapping, Sequence

from tabulate import tabulate

from attnpass import config
from attnpass.errors import ConfigError, unknown_name
from attnpass.lowering import target_named
from attnpass.selfcheck import machine, workers
from attnpass.selfcheck.cases import CASES
from attnpass.selfcheck.cells import Outcome, Verdict

Results = Mapping[tuple[str, str], Outcome]  # by case and kernel
_INTERRUPTED = 130
_LONGEST_TIMEOUT = 1_000_000  # waiting on a pipe takes milliseconds in 32 bits


def run(job: workers.Job, only_kernels: Sequence[str], only_cases: Sequence[str]) -> int:
    """Prints progress to stderr and the table to stdout. Returns the exit status."""
    device = machine.device_named(job.device)
    target = target_named(device.type)
    kernels = [kernel.name for kernel in target.kernels]
    for name in set(only_kernels) - set(kernels):
        raise unknown_name(f"{target.name} kernel", name, kernels)
    for text in only_cases:
        if not any(text.lower() in case for case in CASES):
            raise ConfigError(f"No case has {text!r} in its name. The cases are: {'; '.join(CASES)}.")
    if not 0 < job.timeout <= _LONGEST_TIMEOUT:
        raise ConfigError(f"The timeout must be above 0 and at most {_LONGEST_TIMEOUT} seconds, not {job.timeout:g}.")
    config.checked({"compiler": job.compiler})
    cases = [case for case in CASES if not only_cases or any(text.lower() in case for text in only_cases)]
    cells = [(case, kernel) for case in cases for kernel in dict.fromkeys(only_kernels or kernels)]

    print(machine.described(device, job.compiler or target.default_compiler()), end="\n\n", flush=True)
    results: dict[tuple[str, str], Outcome] = {}
    with contextlib.suppress(KeyboardInterrupt):
        for (case, kernel), outcome in workers.outcomes(job, cells):
            results[case, kernel] = outcome
            print(f"[{len(results)}/{len(cells)}] {case}: {kernel} {outcome}", file=sys.stderr, flush=True)
    print(table(results))
    if len(results) < len(cells):
        print(f"Interrupted, with {len(cells) - len(results)} cells not run.")
        return _INTERRUPTED
    return int(any(outcome.verdict in (Verdict.WRONG, Verdict.CRASHED) for outcome in results.values()))


def table(results: Results) -> str:
    """Markdown. Each distinct reason is a numbered note."""
    cases, kernels = (list(dict.fromkeys(cell[side] for cell in results)) for side in (0, 1))
    notes: dict[str, int] = {}

    def text(outcome: Outcome | None) -> str:
        if outcome is None or not outcome.reason:
            return str(outcome or "not run")
        return f"{outcome} [{notes.setdefault(outcome.reason, len(notes) + 1)}]"

    rows = [[case, *(text(results.get((case, kernel))) for kernel in kernels)] for case in cases]
    counts = collections.Counter(outcome.verdict for outcome in results.values())
    summary = [", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict) + "."]
    ran = {kernel for (_, kernel), outcome in results.items() if outcome.verdict != Verdict.DECLINED}
    summary += [f"{kernel} declined every case, so it was not checked." for kernel in kernels if kernel not in ran]
    parts = [
        tabulate(rows, ["case", *kernels], tablefmt="github"),
        "\n".join(f"{number}. {reason}" for reason, number in notes.items()),
        "\n".join(summary),
    ]
    return "\n\n".join(filter(None, parts))
