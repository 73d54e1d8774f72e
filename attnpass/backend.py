"""The torch.compile backend."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from attnpass import compat, config
from attnpass.handoff import next_compiler
from attnpass.pipeline import Pipeline
from attnpass.report.dumps import Dump
from attnpass.report.sites import Report


class Backend:
    """With a `report` it serves `explain`: it records the sites, and by default runs the graph uncompiled."""

    __name__ = "attnpass"

    def __init__(self, report: Report | None = None) -> None:
        self._report = report
        self._captures_device_graphs = False

    def __call__(
        self,
        graph: GraphModule,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: config.Settings | None = None,
    ) -> Callable[..., Any]:
        explaining = self._report is not None
        settings, in_force = config.resolve(options or {}), config.in_force()
        compiler = next_compiler(settings, mode, default="eager" if explaining else "inductor")
        compat.recompile_unless(lambda: config.in_force() == in_force, "attnpass settings are unchanged")
        self._captures_device_graphs |= compat.captures_device_graphs(compiler)

        dump = Dump(settings.dump_dir)
        dump.graph("before", graph)
        sites = Pipeline(graph, settings, previews=explaining).run()
        dump.graph("after", graph)
        dump.report(Report(sites))

        compiled = compiler(graph, inputs)
        # Only now: a compiler may make Dynamo start the frame again.
        if self._report is not None:
            self._report.sites += sites
        return compiled

    def reset(self) -> None:
        """Called by torch.compiler.reset()."""
        if self._captures_device_graphs:
            compat.reset_device_graphs()


backend = Backend()


def explain(model: Callable[..., Any], **options: Any) -> Callable[..., Report]:
    """`explain(model, **options)(*args, **kwargs)` runs the model once and reports on its attention."""
    config.resolve(options)

    def run(*args: Any, **kwargs: Any) -> Report:
        report = Report()
        with compat.compiled_apart(model, Backend(report), options) as compiled:
            compiled(*args, **kwargs)
        return report

    return run
