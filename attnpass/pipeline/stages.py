"""The stages of a dump.

A site pass changes a site, which has no code until a kernel takes it. So the code after a pass is that of a copy of
the graph, lowered with the passes up to that one.
"""

import copy
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch.fx import Graph, GraphModule, Node

from attnpass import compat
from attnpass.compat import mps as compat_mps
from attnpass.config import Config
from attnpass.graph.nodes import example, is_flex, submodule
from attnpass.lowering.kernel import Target
from attnpass.passes import PASSES
from attnpass.pipeline import Pipeline
from attnpass.report.records import SiteReport
from attnpass.report.stages import Stage, code_of


def copy_of(module: GraphModule) -> GraphModule:
    """It shares the tensors, real and fake, which deepcopy would duplicate."""
    graph = Graph()
    nodes: dict[Node, Node] = {}
    for node in module.graph.nodes:
        nodes[node] = graph.node_copy(node, nodes.__getitem__)
    graph.set_codegen(copy.copy(compat.code_generator(module.graph)))
    result = GraphModule(module, graph)
    for node in module.graph.find_nodes(op="get_attr"):
        if (body := submodule(node)) is not None:
            result.add_submodule(node.target, copy_of(body))
    return result


def between(
    original: GraphModule, sites: Sequence[SiteReport], config: Config, compiler: str, target: Target
) -> Iterator[Stage]:
    """The steps that lead from `original`, which stays as it is, to the graph that was lowered for `sites`."""
    if not any(site.kernel for site in sites):
        return
    applied = [name for name in config.pass_names if any(name in site.rewrites for site in sites)]
    steps = [("kernels", "The sites on their kernels, before any pass.")] + [(x, PASSES[x].help) for x in applied]
    earlier = code_of(original)
    for count, (name, about) in enumerate(steps):
        lowered = copy_of(original)
        with compat.without_guards():
            so_far = replace(config, passes=tuple(applied[:count]), strict=False)
            reports = Pipeline(lowered, so_far, compiler, warns=False).run()
        # A preview may name a kernel whose library is not installed here.
        lost = [
            ours.declined[-1] for ours, real in zip(reports, sites, strict=False) if real.kernel and not ours.kernel
        ]
        about += f" Some sites were not lowered: {lost[0]}" if lost else ""
        yield Stage(name, about, code := code_of(lowered), earlier)
        earlier = code
    if target.after_decompositions:
        yield from _mods(lowered, target)


def _mods(module: GraphModule, target: Target) -> Iterator[Stage]:
    """What the target does to the mods inside Inductor, which a warm cache would never run."""
    calls = [node for x in module.modules() if isinstance(x, GraphModule) for node in x.graph.nodes if is_flex(node)]
    versions: dict[str, str] = {}
    for call in calls:
        alone, inputs = _alone(call)
        with compat.without_guards(), compat.faking(inputs[0].fake_mode), warnings.catch_warnings(action="ignore"):
            traced = compat_mps.trace_decomposed(alone, inputs)
        before = _bodies(traced)
        with compat.without_guards(), warnings.catch_warnings(action="ignore"):
            for step in target.after_decompositions:
                step(traced.graph)
        versions.setdefault(before, _bodies(traced))
    if versions:
        about = "The mods of flex_attention after Inductor's decompositions, as rewritten for the device's kernel."
        yield Stage(f"{target.name}_mods", about, "\n".join(versions.values()), "\n".join(versions))


def _alone(call: Node) -> tuple[GraphModule, list[compat.FakeTensor]]:
    """A graph of just this call, and its inputs."""
    graph = Graph()
    inputs = [node for node in call.all_input_nodes if submodule(node) is None]
    nodes = {node: graph.placeholder(node.name) for node in inputs}
    nodes |= {node: graph.node_copy(node) for node in call.all_input_nodes if node not in nodes}
    graph.output(graph.node_copy(call, nodes.__getitem__))
    return GraphModule(call.graph.owning_module, graph), example(inputs)  # type: ignore[arg-type]


def _bodies(traced: GraphModule) -> str:
    (call,) = filter(is_flex, traced.graph.nodes)
    bodies = filter(None, map(submodule, call.all_input_nodes))
    codes = (
        re.sub(r"class \w+", f"class {x}", code_of(body), count=1)
        for x, body in zip(("score_mod", "mask_mod"), bodies, strict=True)
    )
    return "\n".join(codes)
