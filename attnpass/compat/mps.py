"""What the installed torch's MPS FlexAttention lowering can do, asked of its Metal generator."""

import contextlib
import functools
import inspect
import os
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from attnpass.compat.flex import indexing_as_in_mods
from attnpass.compat.names import private

_TORCH = torch.__version__


def has_flex_lowering() -> bool:
    return _TORCH >= "2.13"


def half_precision_causal_flag_leaks() -> bool:
    """Before 2.13, SDPA on MPS is reported to attend to future keys with `is_causal` in 16 bits."""
    return _TORCH < "2.13"


def sdpa_misreads_permuted_operands() -> bool:
    """Before 2.12, SDPA on MPS takes the batch's stride for granted (pytorch issue 181133)."""
    return _TORCH < "2.12"


def uses_fast_math() -> bool:
    """With it, Metal may assume that no number is NaN or infinite, and reorder sums."""
    return os.environ.get("PYTORCH_MPS_FAST_MATH", "0").strip() not in ("", "0")


def _generator() -> ModuleType:
    module: ModuleType = private("torch._inductor.codegen.metal_flex_attention_template")
    return module


def shader_writes_statistics() -> bool:
    return "write_lse" in inspect.signature(_generator()._generate_metal_shader).parameters


def shader_takes_symbolic_integers() -> bool:
    return hasattr(_generator(), "_CapturedScalar")


def shader_query_block() -> int:
    return int(private("torch._inductor.kernel.flex.flex_mps.BLOCK_M"))


@functools.cache
def shader_has(op: OpOverload, dtype: torch.dtype, operands: int, keywords: tuple[tuple[str, Any], ...] = ()) -> bool:
    """Whether the generator translates a body that consists of this one op."""
    graph = Graph()
    inputs = tuple(graph.placeholder(f"x{position}") for position in range(operands))
    result = graph.call_function(op, inputs, dict(keywords))
    graph.output(result)
    for node in (*inputs, result):
        node.meta["val"] = torch.empty((), dtype=dtype, device="meta")
    try:
        _generator()._fx_graph_to_metal(GraphModule({}, graph), {x.name: x.name for x in inputs}, {}, "out", "t")
    except NotImplementedError:
        return False
    return True


def trace_decomposed(mod: GraphModule, inputs: Sequence[Any]) -> GraphModule:
    """Trace a mod to the ATen ops that Inductor will hand the generator."""
    from torch._inductor.decomposition import select_decomp_table

    run = getattr(mod, "forward", mod)  # past any global hook on modules
    with torch.no_grad(), indexing_as_in_mods():
        return make_fx(lambda *args: run(*args), decomposition_table=select_decomp_table())(*inputs)


@contextlib.contextmanager
def vmap_inside_op() -> Iterator[None]:
    """A dispatch mode, such as the one around a compiled graph's first run, switches vmap off inside an operator."""
    with contextlib.ExitStack() as stack:
        for name in ("DynamicLayerFrontMode", "DynamicLayerBackMode", "Batched", "VmapMode"):
            key = getattr(torch._C.DispatchKey, f"FuncTorch{name}")
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def hint(number: Any) -> Any:
    """A symbolic number's value in the call being compiled, or None if it depends on data. Adds no guard."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number
