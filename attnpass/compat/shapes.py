"""Symbolic shapes for graphs that Dynamo did not trace."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node, Proxy

from attnpass.compat import FakeTensorMode, faking
from attnpass.compat.names import private

_SHAPES = "torch.fx.experimental.symbolic_shapes"


def global_state_guard() -> Callable[[], bool]:
    """Holds while grad mode, autocast, TF32, determinism and the like stay as they are now."""
    check: Callable[[], bool] = private("torch._C._dynamo.guards.GlobalStateGuard")().check
    return check


def symbolic_copies(tensors: Sequence[torch.Tensor], static: Sequence[Sequence[int]]) -> list[Any]:
    """Fake tensors whose sizes may vary, each apart from the others, but for the `static` dimensions of each."""
    shapes = private(_SHAPES)
    mode, kinds = FakeTensorMode(shape_env=shapes.ShapeEnv()), shapes.DimDynamic

    def copy(position: int, tensor: torch.Tensor) -> torch.Tensor:
        fixed = {dim % tensor.dim() for dim in static[position] if -tensor.dim() <= dim}
        sizes = [kinds.STATIC if dim in fixed else kinds.DYNAMIC for dim in range(tensor.dim())]
        plain = tensor.detach().requires_grad_(tensor.requires_grad)  # no view, whose base would need guards too
        context = shapes.StatelessSymbolicContext(dynamic_sizes=sizes)
        return mode.from_tensor(plain, source=_source(position), symbolic_context=context)

    return [copy(position, tensor) for position, tensor in enumerate(tensors)]


def _source(position: int) -> Any:
    return private("torch._dynamo.source.LocalSource")(f"t{position}")


def shape_guard(fakes: Sequence[Any]) -> Callable[[Sequence[torch.Tensor]], bool]:
    """Whether all that has been assumed of the sizes and strides of `symbolic_copies` holds of other tensors."""
    sources = [_source(position) for position in range(len(fakes))]
    tests = fakes[0].fake_mode.shape_env.produce_guards(fakes, sources, ignore_static=False)
    code, names = compile(" and ".join(tests) or "True", "<guards>", "eval"), private(f"{_SHAPES}.SYMPY_INTERP")
    return lambda tensors: bool(eval(code, dict(names), {"L": {f"t{i}": x for i, x in enumerate(tensors)}}))


def propagate(module: GraphModule, inputs: Sequence[Any], mode: FakeTensorMode, records_gradients: bool) -> None:
    """Give each node of an exported graph the fake value that Dynamo would have recorded."""

    class Recorder(private(f"{_SHAPES}.PropagateUnbackedSymInts")):  # type: ignore[misc]
        def run_node(self, node: Node) -> Any:
            node.meta["example_value"] = value = super().run_node(node)
            return value

    with faking(mode), torch.set_grad_enabled(records_gradients):
        Recorder(module).run(*inputs)


def retraced(module: GraphModule, inputs: Sequence[Any], mode: FakeTensorMode) -> GraphModule:
    """The graph as ATen ops and registered operators."""
    interpreter = private(f"{_SHAPES}.PropagateUnbackedSymInts")(module)
    with faking(mode), torch.fx.traceback.preserve_node_meta():
        traced: GraphModule = private("torch.fx.experimental.proxy_tensor.make_fx")(interpreter.run, pre_dispatch=True)(
            *inputs
        )
    return traced


def bind_sizes(module: GraphModule, mode: FakeTensorMode) -> dict[sympy.Symbol, Any]:
    """Record which node brings in each size that depends on data, and return the ranges of those sizes."""
    shapes: Any = mode.shape_env
    paths, ranges = private(f"{_SHAPES}._free_unbacked_symbols_with_path"), dict[sympy.Symbol, Any]()
    for node in module.graph.nodes:
        if node.op == "call_function" and (value := node.meta.get("val")) is not None:
            new = set(private(f"{_SHAPES}.free_unbacked_symbols")(value)) - ranges.keys()
            ranges |= {symbol: shapes.var_to_range[symbol] for symbol in new}
            node.meta.pop("unbacked_bindings", None)
            if new:
                node.meta["unbacked_bindings"] = paths(value, (), shape_env=shapes, pending=new, simplify=True)
    return ranges


def assert_at_run_time(module: GraphModule, conditions: Sequence[sympy.Basic], mode: FakeTensorMode) -> None:
    """An exported program has no guards, so it must check for itself what was assumed of its inputs' sizes."""
    graph, sizes = module.graph, {}
    inputs = graph.find_nodes(op="placeholder")
    shapes: Any = mode.shape_env
    interpret, analysis = private("torch.utils._sympy.interp.sympy_interp"), private("torch.utils._sympy.reference")
    before = set(graph.nodes)
    with graph.inserting_before(inputs[-1].next):
        for node in inputs if conditions else ():
            for dim, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
                if isinstance(size, torch.SymInt) and size.node.expr not in sizes:
                    sizes[size.node.expr] = Proxy(graph.call_function(torch.ops.aten.sym_size.int, (node, dim)))
        for condition in map(shapes.replace, conditions):
            if condition.free_symbols and condition.free_symbols <= sizes.keys():
                holds = interpret(analysis.PythonReferenceAnalysis, sizes, condition).node
                message = f"attnpass rewrote this program for sizes with {condition}."
                graph.call_function(torch.ops.aten._assert_scalar.default, (holds, message))
    with faking(mode):
        for node in (node for node in graph.nodes if node not in before):
            node.meta["val"] = node.target(*torch.fx.node.map_arg(node.args, lambda x: x.meta["val"]))
