"""Takes one graph and its subgraphs through open, find, rewrite and lower."""

import contextlib
import traceback
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from torch.fx import GraphModule, Node

from attnpass import inline, sharded
from attnpass.config import Config
from attnpass.errors import AttnpassWarning, Declined, NoKernelError
from attnpass.find import FINDERS
from attnpass.graph.builder import Builder
from attnpass.graph.index import GraphIndex
from attnpass.graph.modes import Modes
from attnpass.graph.nodes import is_flex
from attnpass.graph.source import Source
from attnpass.lowering import target_named
from attnpass.lowering.kernel import Kernel
from attnpass.lowering.splice import splice
from attnpass.masks.describe import describe
from attnpass.masks.lift import Lifter
from attnpass.passes import PASSES
from attnpass.report import facts
from attnpass.report.probe import Lowered, Probe
from attnpass.report.sites import SiteReport
from attnpass.site import Refusal, Site

_warned_of: set[Hashable] = set()


class _Failed(Exception):
    """A step of ours broke. The site stays as it was."""


@dataclass
class Pipeline:
    module: GraphModule
    config: Config
    previews: bool = False  # a site whose target is not its device is reported on but not changed
    probe: Probe | None = None  # learns how to measure the sites
    warns: bool = True
    modes: Modes | None = None  # in which a subgraph is called

    def __post_init__(self) -> None:
        self.useless: set[Node] = set()
        self.lowered: list[Lowered] = []

    def run(self) -> list[SiteReport]:
        try:
            with self._guarding("reading a graph"):
                refusals = self._open_nodes()
                index = GraphIndex(self.module, self.modes)
                lifter, builder = Lifter(index), Builder(index)
        except _Failed:
            self.module.recompile()
            return []
        found = [self._rewrite(site) if isinstance(site, Site) else site for site in self._find(index, lifter)]
        found = sorted(found + refusals, key=lambda site: index.position[site.anchor])
        reports = [(index.position[site.anchor], self._lower(site, builder)) for site in found]
        for caller, body, modes in index.subgraphs():
            if is_flex(caller):
                body.recompile()
            else:
                inner = replace(self, module=body, modes=modes).run()
                reports += [(index.position[caller], report) for report in inner]
        if self.probe is not None:
            self.probe.add(index, self.lowered)
        if self.useless:
            index.erase_unused(self.useless | lifter.understood)
        self.module.recompile()
        return [report for _, report in sorted(reports, key=lambda pair: pair[0])]

    @contextlib.contextmanager
    def _guarding(self, step: str) -> Iterator[None]:
        try:
            yield
        except Declined:
            raise
        except Exception as error:
            if self.config.strict:
                raise
            problem = f"{step} failed ({type(error).__name__}: {error})."
            # Messages name nodes, so they would differ from layer to layer.
            fault = step, type(error), *((x.filename, x.lineno) for x in traceback.extract_tb(error.__traceback__))
            if self.warns and fault not in _warned_of:
                _warned_of.add(fault)
                warnings.warn(f"attnpass left attention as it was, because {problem}", AttnpassWarning, stacklevel=1)
            raise _Failed(problem) from error

    def _open_nodes(self) -> list[Refusal]:
        calls = [node for node in self.module.graph.nodes if node.op == "call_function"]
        for node in filter(is_flex, calls):
            inline.expose_flex_output(node)
        closed = [node for node in calls if node.target in inline.MODULES or sharded.is_sharded_by_head(node)]
        if not closed:
            return []
        builder, refusals = Builder(GraphIndex(self.module, self.modes)), []
        for node in closed:
            is_module = node.target in inline.MODULES
            try:
                with self._guarding("opening a node"):
                    (inline.open_module if is_module else sharded.localise)(node, builder)
            except (Declined, _Failed) as reason:
                # The finder reports an SDPA call that stayed as it was.
                refusals += [Refusal(node, inline.MODULES[node.target][0], str(reason))] if is_module else []
        return refusals

    def _find(self, index: GraphIndex, lifter: Lifter) -> Iterator[Site | Refusal]:
        for node in index.nodes:
            for spelling, find in FINDERS.items():
                try:
                    with self._guarding(f"finding {spelling} attention"):
                        site = find(node, lifter)
                except (Declined, _Failed) as reason:
                    yield Refusal(node, spelling, str(reason))
                else:
                    yield from filter(None, [site])

    def _rewrite(self, site: Site) -> Site | Refusal:
        site = replace(site, target=self.config.target or site.result.device.type)
        for name in self.config.pass_names:
            try:
                with contextlib.suppress(Declined), self._guarding(f"the pass {name}"):
                    if (rewritten := PASSES[name].rewrite(site)) is not None:
                        site = replace(rewritten, rewrites=(*site.rewrites, name))
            except _Failed as reason:
                return Refusal(site.anchor, site.spelling, str(reason))
        return site

    def _lower(self, site: Site | Refusal, builder: Builder) -> SiteReport:
        spelling = site.anchor.meta.get(inline.OPENED_FROM, site.spelling)
        report = SiteReport(Source.of(site.anchor), spelling, mask="not analysed")
        if isinstance(site, Refusal):
            report.declined.append(site.reason)
        else:
            try:
                with self._guarding("describing a mask"):
                    report.mask = "custom mod" if site.unexpressed else describe(site.whole_mask, *site.axes[2:])
                    report.proven, report.warnings = facts.proven(site), facts.warnings(site)
                kernel = self._try_kernels(site, builder, report)
                report.checked = facts.checked(site, kernel)
                self.lowered.append(Lowered(site, kernel, report))
            except _Failed as reason:
                report.declined.append(str(reason))
        if report.kernel is None and self.config.strict:
            raise NoKernelError(f"No kernel takes the attention at {report.source}. {' '.join(report.declined)}")
        return report

    def _try_kernels(self, site: Site, builder: Builder, report: SiteReport) -> Kernel | None:
        device = site.result.device.type
        target = target_named(site.target)
        kernels = {kernel.name: kernel for kernel in target.kernels}
        for name in dict.fromkeys([*self.config.kernels, *kernels]):
            try:
                if name not in kernels:
                    raise Declined(f"The {target.name} target has no such kernel.")
                with self._guarding(f"the kernel {name}"):
                    kernels[name].check(site, name in self.config.kernels)
                    applied = _as_run_by(site, kernels[name])
                    rewrites = [*applied.rewrites, *kernels[name].rewrites(applied)]
                    if target.name == device or not self.previews:
                        self._apply(applied, kernels[name], builder)
            except Declined as reason:
                report.declined.append(f"{name}: {reason}")
            else:
                report.kernel, report.rewrites = name, rewrites
                return kernels[name]
        return None

    def _apply(self, site: Site, kernel: Kernel, builder: Builder) -> None:
        if splice(site, kernel, builder):
            self.useless |= site.consumed
        for node, target in site.retargeted.items():
            node.op, node.target = "call_function", target


def _as_run_by(site: Site, kernel: Kernel) -> Site:
    """Only a kernel that looks at the mask's values can drop it for being full."""
    if kernel.reads_mask_values or not site.drops_mask_if_full:
        return site
    return replace(site, rewrites=tuple(name for name in site.rewrites if name != "drop_full_mask"))
