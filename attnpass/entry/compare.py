"""Times eager, stock Inductor and attnpass on the user's own inputs."""

import contextlib
import copy
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tabulate import tabulate
from torch.fx import GraphModule, Interpreter, Node
from tqdm.auto import tqdm

from attnpass import compat, config
from attnpass.backend import Backend
from attnpass.compat.apart import compiled_apart, modules_of
from attnpass.entry.explain import check_arguments
from attnpass.pipeline import Pipeline
from attnpass.report.summary import Report

_LEAST_CALLS, _MOST_CALLS, _SECONDS = 3, 200, 1.0  # for each rival


@dataclass(frozen=True)
class Run:
    seconds: float  # the median of a call
    compile_seconds: float  # what the first calls took beyond that
    difference: float  # the largest, from eager's results


@dataclass(frozen=True)
class Comparison:
    eager: Run
    inductor: Run
    attnpass: Run
    attention_share: float  # of eager's time
    report: Report

    def __str__(self) -> str:
        runs = {"eager": self.eager, "Inductor": self.inductor, "attnpass": self.attnpass}
        rows = [
            [
                name,
                f"{1000 * x.seconds:.3g}" if x.seconds < 0.1 else f"{1000 * x.seconds:.0f}",
                f"{self.eager.seconds / x.seconds:.2f}x",
            ]
            + ([] if x is self.eager else [f"{x.compile_seconds:.1f}", f"{x.difference:.1e}"])
            for name, x in runs.items()
        ]
        table = tabulate(rows, ["", "ms", "speed-up", "compile s", "largest difference"], disable_numparse=True)
        taken = (
            f"attnpass took {sum(x.kernel is not None for x in self.report.sites)} of {len(self.report.sites)} sites"
        )
        return f"{table}\n\nAttention is {self.attention_share:.0%} of eager's time, and {taken}."

    def __repr__(self) -> str:
        return f"<Comparison: attnpass is {self.eager.seconds / self.attnpass.seconds:.2f}x eager>"


def compare(model: Callable[..., Any], **options: Any) -> Callable[..., Comparison]:
    """`compare(model, **options)(*args, **kwargs)` prints a table, and returns it. The model is left as it was."""
    check_arguments(model, options)

    def run(*args: Any, **kwargs: Any) -> Comparison:
        calls, report, clock = _Calls(model, args, kwargs), Report(), _AttentionClock()
        rivals = {"Inductor": ("inductor", config.resolve(options).inductor), "attnpass": (Backend(report), options)}
        with tqdm(total=4, leave=False, desc="eager", bar_format="{desc}: {bar} {n}/{total} [{elapsed}]") as bar:
            with torch.compiler.set_stance("force_eager"):
                only_forward, runs = calls.go_through_forward(), [calls.timed(model)]
            for name, (backend, settings) in rivals.items():
                bar.set_description_str(name)
                bar.update()
                with compiled_apart(model, backend, settings, only_forward) as compiled:
                    runs.append(calls.timed(compiled))
            bar.set_description_str("attention's share")
            bar.update()
            with compiled_apart(model, clock, {}, only_forward) as compiled:
                calls.once(compiled)
                clock.seconds = 0.0
                calls.once(compiled)
        result = Comparison(runs[0], runs[1], runs[2], min(clock.seconds / runs[0].seconds, 1.0), report)
        print(result)
        return result

    return run


def _now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


class _Calls:
    """Each call starts from the same inputs, buffers and random state."""

    def __init__(self, model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._model, self._inputs, self._modules = model, (args, kwargs), modules_of(model)
        self._expected: list[torch.Tensor] | None = None

    def go_through_forward(self) -> bool:
        """Whether the model is a method, such as `generate`, that calls its own module."""
        if not isinstance(owner := getattr(self._model, "__self__", None), torch.nn.Module):
            return False
        calls: list[None] = []
        with owner.register_forward_pre_hook(lambda *_: calls.append(None)):
            self.once(self._model)
        return bool(calls)

    def once(self, function: Callable[..., Any]) -> tuple[float, Any]:
        args, kwargs = compat.tree_map(_copied, self._inputs)
        with self._restoring():
            start = _now()
            result = function(*args, **kwargs)
            return _now() - start, result

    def timed(self, function: Callable[..., Any]) -> Run:
        # A second call may compile again, for a state that the first one left.
        (first, result), (second, _), times = self.once(function), self.once(function), list[float]()
        results = [torch.as_tensor(x).detach() for x in compat.tree_leaves(result) if hasattr(x, "__array__")]
        self._expected = results if self._expected is None else self._expected
        while len(times) < _LEAST_CALLS or (sum(times) < _SECONDS and len(times) < _MOST_CALLS):
            times.append(self.once(function)[0])
        usual = statistics.median(times)
        return Run(
            usual, max(first + second - 2 * usual, 0.0), max(map(_difference, results, self._expected), default=0.0)
        )

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        held = [
            (x, name, buffer, buffer.clone()) for x in self._modules for name, buffer in x.named_buffers(recurse=False)
        ]
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        try:
            with torch.random.fork_rng(
                None if accelerator else [], device_type=accelerator.type if accelerator else "cuda"
            ):
                yield
        finally:
            for module, name, buffer, values in held:
                buffer.data.copy_(values)
                if getattr(module, name, None) is not buffer:
                    setattr(module, name, buffer)


def _copied(value: Any) -> Any:
    """A call may write to its inputs, as it does to a cache."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    return value if callable(value) else copy.deepcopy(value)


def _difference(ours: torch.Tensor, eagers: torch.Tensor) -> float:
    if ours.shape != eagers.shape:
        return math.inf
    ours, eagers = ours.cpu().double(), eagers.cpu().double()
    is_same = (ours == eagers) | (ours.isnan() & eagers.isnan())
    return (
        float((ours - eagers).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0).max())
        if ours.numel()
        else 0.0
    )


class _AttentionClock:
    """A backend that runs a graph as eager would, and adds up the time in its attention and masks."""

    seconds = 0.0

    def __call__(self, module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        clock = self
        with compat.unseen_by_user():
            attention = Pipeline(module, config.Config(), "eager", warns=False).attention_nodes()

        class Timing(Interpreter):
            def run_node(self, node: Node) -> Any:
                if node not in attention:
                    return super().run_node(node)
                start, result = _now(), super().run_node(node)
                clock.seconds += _now() - start
                return result

        return Timing(module).run
