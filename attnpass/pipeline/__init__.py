"""Takes one graph and its subgraphs through the steps: open, find, graph passes, find again, site passes, lower."""

import contextlib
import traceback
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

from torch.fx import GraphModule, Node

from attnpass.config import Config
from attnpass.errors import AttnpassWarning, Declined, NoKernelError
from attnpass.find import FINDERS
from attnpass.graph import jagged, modules, reshapes, sharded
from attnpass.graph.builder import Builder
from attnpass.graph.index import GraphIndex
from attnpass.graph.modes import Modes
from attnpass.graph.nodes import is_flex
from attnpass.graph.source import Source
from attnpass.lowering import as_written, target_named
from attnpass.lowering.kernel import Choice
from attnpass.lowering.splice import splice
from attnpass.masks.describe import describe
from attnpass.masks.lift import Lifter
from attnpass.passes import BUILT_IN, PASSES, GraphPass, SitePass
from attnpass.report import facts
from attnpass.report.probe import Lowered, Probe
from attnpass.report.records import SiteReport
from attnpass.site import Destination, Refusal, Site

_warned_of: set[Hashable] = set()


class _Failed(Exception):
    """A step of ours broke. What it was working on stays as it was."""


@dataclass
class _Found:
    """A site, or attention that cannot be one, on its way through the steps."""

    site: Site | Refusal
    spelling: str
    rewrites: list[str] = field(default_factory=list)  # the site passes that applied

    @property
    def anchor(self) -> Node:
        return self.site.place.anchor if isinstance(self.site, Site) else self.site.anchor


@dataclass
class Pipeline:
    module: GraphModule
    config: Config
    compiler: str  # the name of the backend that gets the graph afterwards
    previews: bool = False  # a site whose target is not its device is reported on but not changed
    probe: Probe | None = None  # is told where the masks are, so that it can measure them in a real call
    warns: bool = True
    modes: Modes | None = None  # in which a subgraph is called
    notes: list[str] = field(default_factory=list)  # for the report; subgraphs add to the same list
    captures_graphs: bool = False

    def __post_init__(self) -> None:
        self._useless: set[Node] = set()
        self._lowered: list[Lowered] = []
        self._graph_rewrites: dict[Node, list[str]] = {}  # by anchor
        self._read_rows: dict[Node, Node] = {}
        self._packable: dict[Node, float] = {}

    def run(self) -> list[SiteReport]:
        try:
            with self._guarding("reading a graph"):
                unopened = self._open_nodes()
                self._read()
                found = self._run_graph_passes(list(self._find()))
        except _Failed:
            self.module.recompile()
            return []
        index = self._builder.index
        found = sorted(found + unopened, key=lambda x: index.position[x.anchor])
        for each in found:
            self._run_site_passes(each)
        reports = [(index.position[x.anchor], self._lower(x)) for x in found]
        for caller, body, modes in index.subgraphs():
            if is_flex(caller):
                body.recompile()
            else:
                inner = replace(self, module=body, modes=modes).run()
                reports += [(index.position[caller], report) for report in inner]
        if self.probe is not None:
            self.probe.add(index, self._lowered)
        if self._useless:
            index.erase_unused(self._useless | self._lifter.understood)
        self.module.recompile()
        return [report for _, report in sorted(reports, key=lambda pair: pair[0])]

    def attention_nodes(self) -> set[Node]:
        """The nodes of this graph that compute attention or its masks. Only the step "open" changes the graph."""
        nodes = {x.anchor for x in self._open_nodes()}
        self._read()
        for site in (x.site for x in self._find()):
            nodes |= site.place.consumed | site.place.producers if isinstance(site, Site) else {site.anchor}
        self.module.recompile()
        return nodes

    @contextlib.contextmanager
    def _guarding(self, step: str, may_decline: bool = True) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.config.strict or (may_decline and isinstance(error, Declined)):
                raise
            problem = f"{step} failed ({type(error).__name__}: {error})."
            # Messages name nodes, so they would differ from layer to layer.
            fault = step, type(error), *((x.filename, x.lineno) for x in traceback.extract_tb(error.__traceback__))
            if self.warns and fault not in _warned_of:
                _warned_of.add(fault)
                warnings.warn(f"attnpass left attention as it was, because {problem}", AttnpassWarning, stacklevel=1)
            raise _Failed(problem) from error

    def _read(self) -> None:
        index = GraphIndex(self.module, self.modes)
        self._lifter, self._builder = Lifter(index), Builder(index)

    def _open_nodes(self) -> list[_Found]:
        """Returns the attention modules that stay closed. The finder reports an SDPA call that does."""
        calls = [node for node in self.module.graph.nodes if node.op == "call_function"]
        for node in filter(is_flex, calls):
            modules.expose_flex_output(node)
        in_place = list(filter(reshapes.is_reshape_in_place, self.module.graph.nodes))
        if in_place:
            self._read()
        for node in in_place:
            reshapes.make_view(node, self._builder)
        wrapped = dict.fromkeys(filter(sharded.is_sharded_by_head, calls), sharded.localise)
        wrapped |= dict.fromkeys(filter(jagged.is_ragged_batch, calls), jagged.unpack)
        closed = [node for node in calls if modules.closed_as(node) or node in wrapped]
        if closed:
            self._read()
        unopened = []
        for node in closed:
            module = modules.closed_as(node)
            try:
                with self._guarding("opening a node"):
                    modules.open_module(node, self._builder, *module) if module else wrapped[node](node, self._builder)
            except (Declined, _Failed) as reason:
                unopened += [_Found(Refusal(node, str(reason)), module[0])] if module else []
        return unopened

    def _find(self) -> Iterator[_Found]:
        for node in self._lifter.index.nodes:
            for spelling, find in FINDERS.items():
                try:
                    with self._guarding(f"finding {spelling} attention"):
                        site = find(node, self._lifter)
                except (Declined, _Failed) as reason:
                    yield _Found(Refusal(node, str(reason)), spelling)
                else:
                    yield from [] if site is None else [_Found(self._with_destination(site), spelling)]

    def _with_destination(self, site: Site) -> Site:
        device = site.result.device.type
        target = self.config.target or device
        if target != device:  # where eager would not have had the CPU's kernel
            site = replace(site, eager=replace(site.eager, merged_statistics=False))
        if (read := self._read_rows.get(site.place.anchor)) is not None:
            rows = self._lifter.opaque(read, site.place.anchor)
            sequence = site.axes.batch if site.axes.batch.size == rows.shape[0] else site.axes.head
            site = site.with_problem(read_rows=rows.at((sequence.value, site.axes.query.value)))
        is_preview, is_edited = self.previews and target != device, not set(self.config.pass_names) <= set(BUILT_IN)
        return site.with_place(
            destination=Destination(target, self.compiler, is_preview, self.captures_graphs, is_edited)
        )

    def _run_graph_passes(self, found: list[_Found]) -> list[_Found]:
        for step in map(PASSES.__getitem__, self.config.pass_names):
            sites = [x.site for x in found if isinstance(x.site, Site)]
            if not isinstance(step, GraphPass) or not sites:
                continue
            with contextlib.suppress(Declined, _Failed):
                with self._guarding(f"the pass {step.name}"):
                    outcome = step.rewrite(sites, self._builder)
                self.notes += outcome.notes
                self._read_rows |= outcome.read_rows
                self._packable |= outcome.packable
                for anchor in outcome.rewritten:
                    self._graph_rewrites.setdefault(anchor, []).append(step.name)
                if outcome.rewritten:
                    self._read()
                    found = list(self._find())
        return found

    def _run_site_passes(self, found: _Found) -> None:
        for step in map(PASSES.__getitem__, self.config.pass_names):
            if not isinstance(step, SitePass) or not isinstance(found.site, Site):
                continue
            try:
                with contextlib.suppress(Declined), self._guarding(f"the pass {step.name}"):
                    if (site := step.rewrite(found.site)) is not None:
                        found.site = site
                        found.rewrites.append(step.name)
            except _Failed as reason:
                found.site = Refusal(found.anchor, str(reason))

    def _lower(self, found: _Found) -> SiteReport:
        site, anchor = found.site, found.anchor
        report = SiteReport(Source.of(anchor), anchor.meta.get(modules.OPENED_FROM, found.spelling), "not analysed")
        report.rewrites = list(self._graph_rewrites.get(anchor, ()))
        report.packable = self._packable.get(anchor, 0.0)
        if isinstance(site, Refusal):
            report.declined.append(site.reason)
        else:
            try:
                problem = site.problem
                with self._guarding("describing a mask"):
                    report.mask = "custom mod" if problem.unexpressed else describe(problem.whole_mask, *site.axes[2:])
                    report.proven, report.warnings = facts.proven(problem, found.rewrites), facts.warnings(problem)
                choice = self._choose(site, report)
                report.checked = facts.checked(problem, choice is not None and choice.reads_mask_values)
                if choice is not None:
                    passes = (
                        [] if choice.keeps_call else facts.in_effect(found.rewrites, problem, choice.reads_mask_values)
                    )
                    report.rewrites = list(dict.fromkeys([*report.rewrites, *passes, *choice.rewrites]))
                self._lowered.append(
                    Lowered(site, as_written.skipping(site) if choice is None else choice.skips, report)
                )
            except _Failed as reason:
                report.declined.append(str(reason))
        if report.kernel is None and self.config.strict:
            raise NoKernelError(f"No kernel takes the attention at {report.source}. {' '.join(report.declined)}")
        return report

    def _choose(self, site: Site, report: SiteReport) -> Choice | None:
        """The choice of the first kernel that takes the site, which is also applied unless this is a preview."""
        target = target_named(site.target)
        kernels = {kernel.name: kernel for kernel in target.kernels}
        for name in dict.fromkeys([*self.config.kernels, *kernels]):
            try:
                if name not in kernels:
                    raise Declined(f"The {target.name} target has no such kernel.")
                with self._guarding(f"the kernel {name}"):
                    choice = kernels[name].select(site, name in self.config.kernels)
            except Declined as reason:
                report.declined.append(f"{name}: {reason}")
                continue
            with self._guarding(f"the kernel {name}", may_decline=False):
                if not site.place.destination.is_preview and splice(site, choice, self._builder):
                    self._useless |= site.place.consumed
            report.kernel = name
            return choice
        return None
