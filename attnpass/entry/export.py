"""Rewrites an exported program."""

import copy
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from attnpass import compat, config
from attnpass.compat import shapes
from attnpass.errors import ConfigError
from attnpass.pipeline import Pipeline, stages


def rewrite(exported_program: ExportedProgram, **options: Any) -> ExportedProgram:
    """A new program with the same inputs, outputs and weights. Under `no_grad` it gets the kernels for inference."""
    if not isinstance(program := exported_program, ExportedProgram):
        raise ConfigError(f"rewrite takes what torch.export.export returns, not {type(program).__name__}.")
    settings, module = config.resolve(options), stages.copy_of(program.graph_module)
    inputs = _fake_inputs(program)
    mode = next((x.fake_mode for x in inputs if isinstance(x, compat.FakeTensor)), None)
    if mode is None or mode.shape_env is None:
        return program
    assumed, records_gradients = len(mode.shape_env.guards), torch.is_grad_enabled()
    for body in module.modules():
        for node in body.graph.nodes if isinstance(body, GraphModule) else ():
            node.meta["example_value"] = node.meta.get("val")
    with compat.unseen_by_user():
        shapes.propagate(module, inputs, mode, records_gradients)
        if not any(site.kernel for site in Pipeline(module, settings, settings.compiler or "eager").run()):
            return program
        traced = shapes.retraced(module, inputs, mode)
    shapes.assert_at_run_time(traced, [guard.expr for guard in mode.shape_env.guards[assumed:]], mode)
    return _with_graph(program, traced, program.range_constraints | shapes.bind_sizes(traced, mode))


def _fake_inputs(program: ExportedProgram) -> list[Any]:
    """A loaded program's fake weights do not say that they need gradients."""
    inputs = []
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True):
        value = node.meta.get("val")
        if isinstance(value, compat.FakeTensor):
            learns = value.requires_grad or getattr(program.state_dict.get(spec.target or ""), "requires_grad", False)
            value = value.detach().requires_grad_(learns)
        inputs.append(value)
    return inputs


def _with_graph(program: ExportedProgram, traced: GraphModule, ranges: dict[Any, Any]) -> ExportedProgram:
    signature, graph = copy.deepcopy(program.graph_signature), traced.graph
    inputs = list(zip(graph.find_nodes(op="placeholder"), program.graph.find_nodes(op="placeholder"), strict=True))
    taken = {old.name for _, old in inputs}
    for node in graph.nodes:
        node.name += "_rewritten" * (node.name in taken)
    for new, old in inputs:
        new.name, new.target, new.meta = old.name, old.target, dict(old.meta)
    graph.output_node().args = (results := tuple(compat.tree_leaves(graph.output_node().args)),)
    graph.set_codegen(torch.fx.CodeGen())
    for spec, result in zip(signature.output_specs, results, strict=True):
        spec.arg.name = result.name if isinstance(result, torch.fx.Node) else spec.arg.name
    traced.meta.update(program.graph_module.meta)
    traced.recompile()
    calls, verifiers = copy.deepcopy(program.module_call_graph), program.verifiers
    return ExportedProgram(
        traced,
        graph,
        signature,
        program.state_dict,
        ranges,
        calls,
        program.example_inputs,
        program.constants,
        verifiers=verifiers,
    )
