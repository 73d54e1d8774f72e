"""The torch.compile backend."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule

from attnpass import compat, config
from attnpass.graph.nodes import device_of
from attnpass.lowering import target_named
from attnpass.pipeline import Pipeline, inductor_faults, stages
from attnpass.pipeline.handoff import next_compiler, notes
from attnpass.report.dumps import Dump
from attnpass.report.probe import Probe
from attnpass.report.summary import Report

_CAPTURING_COMPILERS = ("cudagraphs", "npu", "npugraph_ex")


class Backend:
    """Adds its sites to `report`, if given.

    With `previews` it serves `explain`: the graph runs uncompiled by default, every call is measured, and a site
    whose target is not its device is reported on but not changed.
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
        name = settings.compiler or ("eager" if self._previews else target.default_compiler())
        compiler = next_compiler(settings, mode, target, name)
        compat.recompile_unless(lambda: config.in_force() == in_force, "attnpass settings are unchanged")
        captures = compat.captures_device_graphs(compiler)
        self._captures_device_graphs |= captures
        captures |= name in _CAPTURING_COMPILERS

        with compat.unseen_by_user():
            dump = None if settings.dump_dir is None else Dump(settings.dump_dir, graph)
            probe = Probe(draws=dump is not None) if dump or self._previews else None
            original = graph if dump is None else stages.copy_of(graph)
            pipeline = Pipeline(graph, settings, name, self._previews, probe, notes=notes(), captures_graphs=captures)
            report = Report(pipeline.run(), graphs=1, notes=list(dict.fromkeys(pipeline.notes)))
            if dump is not None:
                between = stages.between(original, report.sites, settings, name, target)
                dump.rewritten(graph, report, between, self._previews and target.name != device_of(graph))

        if needed := inductor_faults.settings_for(graph.graph):
            compiler = next_compiler(replace(settings, inductor={**settings.inductor, **needed}), mode, target, name)
        try:
            compiled = compiler(graph, inputs)
        except compat.RestartAnalysis:
            # Dynamo will trace the frame again, and this graph will never run.
            if dump is not None:
                dump.discard()
            raise
        if self._report is not None:
            self._report.sites += report.sites
            self._report.graphs += 1
            self._report.notes = list(dict.fromkeys(self._report.notes + report.notes))
        if probe is None or not report.sites:
            return compiled
        return _measuring(compiled, probe, dump, once=not self._previews)

    def reset(self) -> None:
        """Called by torch.compiler.reset()."""
        if self._captures_device_graphs:
            compat.reset_device_graphs()


def _measuring(compiled: Callable[..., Any], probe: Probe, dump: Dump | None, once: bool) -> Callable[..., Any]:
    """The probe goes first, because the call may overwrite its inputs."""
    due, one_thread = [(probe, dump)], threading.Lock()

    def run(*inputs: Any) -> Any:
        if due and not compat.is_tracing(inputs):
            with one_thread:
                for measurer, files in due:
                    measurer.run(inputs)
                    if files is not None:
                        files.update()
                if once:
                    due.clear()  # which also frees the graph and its copies
        return compiled(*inputs)

    return run


backend = Backend()
