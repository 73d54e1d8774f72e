"""The torch.compile backend."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from attnpass import compat, config
from attnpass.graph.nodes import device_of
from attnpass.handoff import next_compiler
from attnpass.lowering import target_named
from attnpass.pipeline import Pipeline
from attnpass.report.dumps import Dump
from attnpass.report.sites import Report


class Backend:
    """Adds its sites to `report`, if given.

    With `previews` it serves `explain`: the graph runs uncompiled by default, and a site whose target is not its
    device is reported on but not changed.
    """

    __name__ = "attnpass"

    def __init__(self, report: Report | None = None, previews: bool = False) -> None:
        self._report, self._previews = report, previews
        self._captures_device_graphs = False

    def __call__(
        self,
        graph: GraphModule,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: config.Settings | None = None,
    ) -> Callable[..., Any]:
        settings, in_force = config.resolve(options or {}), config.in_force()
        target = target_named(settings.target or device_of(graph))
        compiler = next_compiler(settings, mode, target, settings.compiler or ("eager" if self._previews else None))
        compat.recompile_unless(lambda: config.in_force() == in_force, "attnpass settings are unchanged")
        self._captures_device_graphs |= compat.captures_device_graphs(compiler)

        dump = Dump(settings.dump_dir)
        dump.graph("before", graph)
        sites = Pipeline(graph, settings, self._previews).run()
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
        with compat.compiled_apart(model, Backend(report, previews=True), options) as compiled:
            compiled(*args, **kwargs)
        return report

    return run
