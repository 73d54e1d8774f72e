"""Compares a tiny model of each architecture in transformers, diffusers and timm with eager, and counts its sites.

It downloads nothing.
"""

import argparse
import importlib
import importlib.metadata
import importlib.util
import json
import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

os.environ["HF_HUB_OFFLINE"] = "1"  # some configs would fetch a backbone

import torch
from tqdm import tqdm

import attnpass
from attnpass import compat
from attnpass.backend import Backend
from benchmarks import tiny, totals
from benchmarks.attention_count import AttentionCount

LIBRARIES, SECONDS = ("transformers", "diffusers", "timm"), 60


class Listing:
    """The backend. `calls` counts a site each time that its graph runs, as layers may share one graph."""

    def __init__(self) -> None:
        self.report, self.calls = attnpass.Report(), 0
        self._backend = Backend(self.report)

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        before = len(self.report.sites)
        compiled = self._backend(graph, inputs, options={"compiler": "eager", "strict": False})
        sites = len(self.report.sites) - before

        def run(*args: Any) -> Any:
            self.calls += sites
            return compiled(*args)

        return run


def floats(model: Callable[..., Any], inputs: dict[str, Any]) -> list[torch.Tensor]:
    torch.manual_seed(1)
    return [x for x in compat.tree_leaves(model(**inputs)) if torch.is_tensor(x) and x.is_floating_point()]


def rounding(model: torch.nn.Module, inputs: dict[str, Any], wanted: list[torch.Tensor]) -> list[float]:
    """How far eager's results move when each weight changes in its last bit. Some random models amplify that."""
    weights = {name: x for name, x in model.named_parameters() if x.is_floating_point()}
    nudged = {name: x.nextafter(torch.randn_like(x)) for name, x in weights.items()}
    moved = floats(lambda **inputs: torch.func.functional_call(model, nudged, (), inputs), inputs)
    return [float((a - b).nan_to_num().abs().max()) if a.numel() else 0 for a, b in zip(moved, wanted, strict=True)]


def failure(
    model: Callable[..., Any], inputs: dict[str, Any], wanted: list[torch.Tensor], noise: Sequence[float] = ()
) -> str:
    try:
        for ours, eagers, moved in zip(floats(model, inputs), wanted, noise or [0] * len(wanted), strict=True):
            typical = float(eagers[eagers.abs() < 1e9].abs().mean().nan_to_num())
            torch.testing.assert_close(ours, eagers, atol=1e-3 * typical + 2 * moved, rtol=1e-3, equal_nan=True)
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:300]
    return ""


@torch.no_grad()
def examine(library: ModuleType, name: str, attention: str) -> dict[str, Any]:
    try:
        model, inputs = tiny.runnable(library, name, attention)
    except LookupError as error:
        return {"outcome": totals.NOT_BUILT, "why": str(error)}
    with AttentionCount(model) as in_eager:
        wanted = floats(model, inputs)
    if not in_eager.total:
        return {"outcome": totals.NO_ATTENTION}
    listing, in_graphs = Listing(), AttentionCount(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fault = failure(compiled := torch.compile(model, backend=listing), inputs, wanted)
    calls, noise = listing.calls, rounding(model, inputs, wanted) if "not close" in fault else []
    fault = failure(compiled, inputs, wanted, noise) if noise else fault
    fault = fault or next((str(x.message) for x in caught if x.category.__name__ == "AttnpassWarning"), "")
    sites = [site.kernel or site.declined[-1] for site in listing.report.sites]
    result = {"outcome": totals.FAULT if fault else totals.EQUAL, "fault": fault, "sites": sites, "noise": noise}
    if not fault and calls >= in_eager.total:
        return result

    def counting(graph: torch.fx.GraphModule, _: list[Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            with in_graphs:
                return graph(*args)

        return run

    # The same run without attnpass tells our faults from Dynamo's, and shows which attention reaches a backend.
    torch.compiler.reset()
    if why := failure(torch.compile(model, backend=counting), inputs, wanted, noise):
        return {"outcome": totals.DYNAMO_FAILS, "why": why}
    unlisted = max(in_graphs.total - calls, 0)
    return result | {"unlisted": unlisted, "outside": max(in_eager.total - calls - unlisted, 0)}


def recipes(library: str) -> ModuleType:
    return importlib.import_module(f"benchmarks.tiny.{library}")


def out_of_time(*_: Any) -> NoReturn:
    raise KeyboardInterrupt  # which no library swallows


def in_worker(job: tuple[str, str, str]) -> dict[str, Any]:
    library, name, attention = job
    versions = ", ".join(f"{x} {importlib.metadata.version(x)}" for x in (library, "torch"))
    result = {"library": versions, "name": name, "attention": attention}
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, out_of_time)
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        return result | examine(recipes(library), name, attention)
    except KeyboardInterrupt:
        return result | {"outcome": totals.NOT_BUILT, "why": f"It takes over {SECONDS} s."}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        torch.compiler.reset()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default all")
    parser.add_argument("--library", action="append", choices=LIBRARIES, help="by default all that are installed")
    parser.add_argument("--attention", choices=["eager", "sdpa"], default="eager", help="where there is a choice")
    parser.add_argument("--log", type=Path, default=os.devnull, help="gains one line of JSON a model")
    parser.add_argument("--workers", type=int)
    arguments, results = parser.parse_args(), []
    jobs = [
        (library, name, arguments.attention)
        for library in arguments.library or filter(importlib.util.find_spec, LIBRARIES)
        for name in recipes(library).names()
        if not arguments.names or name in arguments.names
    ]
    if unknown := set(arguments.names).difference(*jobs):
        parser.error(f"No installed library has {', '.join(sorted(unknown))}.")
    with multiprocessing.Pool(arguments.workers, maxtasksperchild=60) as pool, arguments.log.open("a", 1) as log:
        for result in tqdm(pool.imap_unordered(in_worker, jobs), total=len(jobs), disable=None):
            results.append(result)
            print(json.dumps(result), file=log)
    print(totals.tables(results))
    faulty = [x for x in results if x.get("fault") or x.get("unlisted")]
    raise SystemExit("\n".join(f"{x['name']}: {x['fault'] or 'unlisted attention'}" for x in faulty) or 0)
