"""Measures a graph's masks on the inputs of a real call.

It replays the few nodes that the masks are made from, so the compiled graph is the same with and without it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from attnpass import compat
from attnpass.graph.builder import Builder
from attnpass.graph.flex import FlexCall
from attnpass.graph.index import GraphIndex
from attnpass.graph.nodes import name_of, submodule
from attnpass.graph.replay import Replay, Watch
from attnpass.masks import forms
from attnpass.masks.evaluate import Values
from attnpass.masks.terms import TRUE, Axis, is_size, leaves_in, symbols_in
from attnpass.plans.skipping import Skipping
from attnpass.report.measure import BlockLists, Measurement, Subject, measure
from attnpass.report.records import SiteReport
from attnpass.site import Site

# Calls that run their first subgraph once, on their last arguments.
_WRAPPERS = ("tag_activation_checkpoint", "invoke_subgraph", "autograd_function_apply", "wrap", "hints_wrapper")
_WRAPPERS_OF_MODES = ("wrap_with_set_grad_enabled", "wrap_with_autocast", "dynamo_bypassing_wrapper")
_REMEMBERED = 4  # masks, since layers of a few kinds take turns


@dataclass(frozen=True)
class Lowered:
    site: Site
    skipping: Skipping
    report: SiteReport


class Probe:
    """One for a graph and its subgraphs, which are added before the graphs that call them."""

    def __init__(self, draws: bool) -> None:
        self._draws = draws
        self._replays: dict[GraphModule, Replay] = {}
        self._root: Replay | None = None
        self._recent: list[tuple[Any, Any, Measurement]] = []

    def add(self, index: GraphIndex, sites: Sequence[Lowered]) -> None:
        """The sites are lowered, but the nodes that made their masks must not have been erased yet."""
        module = index.module
        try:
            with _leaving_unchanged(module.graph), compat.without_guards():
                builder = Builder(index)
                watches = [watch for lowered in sites for watch in self._site_watch(lowered, builder)]
                watches += [watch for node in index.nodes for watch in self._subgraph_watches(node)]
                self._replays[module] = Replay(GraphIndex(module, index.modes[index.nodes[0]]), watches)
        except Exception as error:  # a report is not worth the user's run
            for lowered in sites:
                lowered.report.unmeasured = f"Reading the graph failed ({type(error).__name__}: {error})."
        if index.is_root:
            self._root = self._replays.get(module)

    def run(self, inputs: Sequence[Any]) -> None:
        if self._root is not None:
            self._root.run(dict(enumerate(inputs)))
        self._recent.clear()

    def _site_watch(self, lowered: Lowered, builder: Builder) -> Iterator[Watch]:
        site, skipping, report = lowered.site, lowered.skipping, lowered.report
        problem = site.problem
        blocks = _block_lists(site) if skipping is Skipping.UNLISTED else None
        if blocks is None and skipping is Skipping.UNLISTED:
            skipping = Skipping.NONE
        subject = Subject(
            problem.whole_mask,
            site.axes,
            skipping,
            site.eager.empty_rows == "nan",
            problem.sinks is not None,
            not problem.unexpressed,
        )
        terms = sympy.Tuple(*subject.mask.terms, *site.axes)
        lengths = sympy.Tuple(terms, *(axis.size for axis in symbols_in(terms) if isinstance(axis, Axis)))
        leaves, symbols = leaves_in(terms), sorted(filter(is_size, symbols_in(lengths)), key=str)

        def refuse(reason: str) -> None:
            report.unmeasured = "" if report.tiles else reason

        def see(inputs: Any) -> None:
            tensors, sizes, lists = inputs
            values = Values(dict(zip(leaves, tensors, strict=True)), dict(zip(symbols, sizes, strict=True)), {})
            try:
                result = self._measured(subject, values, lists and BlockLists(*lists))
                report.padding = _padded_share(site, values) if report.packable else None
            except Exception as error:
                refuse(f"Evaluating the mask failed ({type(error).__name__}: {error}).")
                return
            report.tiles = result.tiles if report.tiles is None else report.tiles + result.tiles
            report.warnings = list(dict.fromkeys(report.warnings + result.warnings))
            report.pictures, report.unmeasured = report.pictures or result.pictures, ""

        if problem.unexpressed and blocks is None:
            return refuse("The mod could not be expressed, and no BlockMask decides what the kernel visits.")
        try:
            with builder.editing(site.place.anchor, site.result, differentiable=False):
                sizes = [builder.size(compat.size_now(symbol, builder.fake_mode)) for symbol in symbols]
                inputs = [site.place.lifter.node_of(leaf, builder) for leaf in leaves], sizes, blocks
        except Exception as error:
            return refuse(f"The mask's inputs are out of reach ({type(error).__name__}: {error}).")
        refuse("The site has not run.")
        yield Watch(site.place.anchor, inputs, see, refuse)

    def _measured(self, subject: Subject, values: Values, blocks: BlockLists | None) -> Measurement:
        """Layers that share a mask are measured once."""
        given = [*values.leaves.values(), *(blocks.lists if blocks else ())]
        key = subject, values.sizes, [compat.tensor_state(x) if isinstance(x, torch.Tensor) else x for x in given]
        result = next((result for known, _, result in self._recent if known == key), None)
        if result is None:
            with torch.device("cpu"), torch.autocast("cpu", enabled=False):
                result = measure(subject, values, blocks, self._draws)
            # The tensors are kept too, or their memory could be given to another mask.
            self._recent = [(key, given, result), *self._recent[: _REMEMBERED - 1]]
        return result

    def _subgraph_watches(self, caller: Node) -> Iterator[Watch]:
        bodies = list(filter(None, map(submodule, caller.all_input_nodes)))
        for position, body in enumerate(bodies):
            replay, name = self._replays.get(body), name_of(caller)
            if replay is None or not replay.watches:
                continue
            if name != "cond" and (position or name not in _WRAPPERS + _WRAPPERS_OF_MODES):
                replay.refuse(f"The site is in a loop or a backward function ({name}).")
                continue
            operands = compat.tree_leaves(caller.args)[-replay.arity :]
            taken = (caller.args[0], position == 0) if name == "cond" else (True, True)
            yield Watch(caller, ({n: operands[n] for n in replay.inputs}, taken), _entering(replay), replay.refuse)


def _padded_share(site: Site, values: Values) -> float | None:
    if (is_real := forms.key_padding(site.problem.mask.keep, site.axes)) is TRUE:
        return None
    axes = site.axes.batch, site.axes.head, site.axes.key
    indices = torch.meshgrid(*(torch.arange(values.size(axis.size), device="cpu") for axis in axes), indexing="ij")
    return 1 - float(values.at(dict(zip(axes, indices, strict=True))).of(is_real).float().mean())


def _entering(replay: Replay) -> Callable[[Any], None]:
    def see(inputs: Any) -> None:
        operands, (condition, branch) = inputs
        if bool(condition) == branch:
            replay.run(operands)

    return see


def _block_lists(site: Site) -> tuple[Any, ...] | None:
    """The arguments of BlockLists."""
    call = FlexCall.of(site.place.anchor)
    return (call.block_size, call.block_lists) if call.has_block_mask else None


@contextlib.contextmanager
def _leaving_unchanged(graph: Graph) -> Iterator[None]:
    before = set(graph.nodes)
    try:
        yield
    finally:
        for node in reversed(graph.nodes):
            if node not in before:
                graph.erase_node(node)
