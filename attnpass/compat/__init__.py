"""The only importer of private torch modules, so that a torch upgrade is repaired in one place."""

import contextlib
import contextvars
import functools
import operator
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
import torch._dynamo
import torch._inductor.config
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import TracingContext, active_fake_mode
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils._sympy import functions as size_functions

from attnpass.compat.names import private

__all__ = [
    "CustomGraphPass",
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "RestartAnalysis",
    "TorchDispatchMode",
    "tree_leaves",
    "tree_map",
    "unset_fake_temporarily",
]

Compiler = Callable[[torch.fx.GraphModule, Sequence[Any]], Callable[..., Any]]

# A torch without one of these never puts it in a graph.
ENCODER_LAYER = getattr(torch, "_transformer_encoder_layer_fwd", object())
NATIVE_MULTI_HEAD = getattr(torch, "_native_multi_head_attention", object())

# How to compute each function that torch's size expressions are made of.
SIZE_OPERATORS: dict[type, Callable[..., Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Max: torch.sym_max,
    sympy.Min: torch.sym_min,
    size_functions.Max: torch.sym_max,
    size_functions.Min: torch.sym_min,
    size_functions.FloorDiv: operator.floordiv,
    size_functions.CleanDiv: operator.floordiv,
    size_functions.Mod: operator.mod,
    size_functions.PythonMod: operator.mod,
}
size_quotient = size_functions.FloorDiv


def size_expr(size: int | torch.SymInt) -> sympy.Expr:
    """A size as sympy sees it. Adds no guard."""
    return _cancelled(size.node.expr) if isinstance(size, torch.SymInt) else sympy.Integer(size)


@functools.lru_cache(maxsize=1024)
def _cancelled(size: sympy.Expr) -> sympy.Expr:
    """Reshapes leave sizes such as (s0 * s1) // s0, which would hide that two axes are equally long."""

    def cancel(quotient: sympy.Expr) -> sympy.Expr:
        exact = sympy.cancel(quotient.args[0] / quotient.args[1])
        return exact if sympy.denom(sympy.together(exact)) == 1 else quotient

    return size.replace(lambda part: isinstance(part, size_functions.FloorDiv), cancel)


def size_hint(size: sympy.Expr, fake_mode: FakeTensorMode) -> int:
    """The size in the call being compiled. For choices of speed only: it adds no guard."""
    shapes: Any = fake_mode.shape_env
    return int(size.xreplace(_example_sizes(shapes)) if size.free_symbols else size)


def symbolic_size(size: sympy.Expr | int, fake_mode: FakeTensorMode) -> Any:
    """The inverse of `size_expr`."""
    if not sympy.sympify(size).free_symbols:
        return int(size)
    shapes: Any = fake_mode.shape_env
    return shapes.create_symintnode(size, hint=size_hint(size, fake_mode))


def size_now(size: sympy.Expr, fake_mode: FakeTensorMode) -> sympy.Expr:
    """The size without the symbols that guards have since tied to a number or to other symbols."""
    shapes: Any = fake_mode.shape_env
    return shapes.replace(size)


def guard(condition: sympy.Basic, fake: torch.Tensor) -> bool:
    """Whether a condition on sizes holds in the call being compiled. A call in which that changes recompiles."""
    if not condition.free_symbols:
        return bool(condition)
    tensor: Any = fake
    return bool(tensor.fake_mode.shape_env.evaluate_expr(condition))


def divides(divisor: int, size: sympy.Expr, fake: torch.Tensor) -> bool:
    """`guard` for divisibility."""
    return guard(sympy.Eq(size_functions.Mod(size, divisor), 0), fake)


def depends_on_data(tensor: torch.Tensor) -> bool:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return bool(free_unbacked_symbols(tensor))


def new_size(like: torch.Tensor) -> torch.SymInt:
    """In a fake kernel: a positive size that depends on data, at most that of `like`.

    torch's own way needs a setting that is fixed by now.
    """
    from torch.fx.experimental.symbolic_shapes import _constrain_range_for_size

    fake: Any = like
    size: torch.SymInt = fake.fake_mode.shape_env.create_unbacked_symint()
    _constrain_range_for_size(size, min=1)
    # Inductor fuses no loop of whose size it has no idea. A round number lets more calls share its cache.
    most = size_hint(size_expr(like.numel()), fake.fake_mode)
    fake.fake_mode.shape_env.var_to_hint_override[size.node.expr] = 1 << most.bit_length() - 1
    return size


def bind_new_sizes(node: torch.fx.Node) -> None:
    """Record that this node's results bring in the sizes from `new_size`, as Dynamo does for its own nodes."""
    from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings

    value = node.meta["example_value"]
    node.meta["unbacked_bindings"] = compute_unbacked_bindings(tree_leaves(value)[0].fake_mode.shape_env, value)


def jagged_like(values: torch.Tensor, like: Any) -> torch.Tensor:
    """A jagged tensor of `values`, divided as `like` is."""
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

    jagged: torch.Tensor = nested_view_from_values_offsets_lengths(
        values, like.offsets(), like.lengths(), min_seqlen=like._maybe_min_seqlen, max_seqlen=like._maybe_max_seqlen
    )
    return jagged


def ragged_dim(jagged: Any) -> int:
    return int(jagged._ragged_idx)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether vmap, grad or another torch.func transform wraps the tensor."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def untransformed(tensor: torch.Tensor) -> torch.Tensor:
    while is_transformed(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory."""
    tensor = untransformed(tensor)
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def tensor_state(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for views of the same live memory, with no write between them that torch counts."""
    version = None if tensor.is_inference() else tensor._version
    return storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, version


def code_generator(graph: torch.fx.Graph) -> Any:
    return graph._codegen


def mutates(op: OpOverload | OpOverloadPacket) -> bool:
    overloads = [op] if isinstance(op, OpOverload) else [getattr(op, name) for name in op.overloads()]
    return any(overload._schema.is_mutable and "out" not in overload._overloadname for overload in overloads)


def reshapes_in_place(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") and name != "detach_" else None
    return packet is not None and any(torch.Tag.inplace_view in getattr(packet, x).tags for x in packet.overloads())


def sdpa_switches() -> tuple[bool, bool]:
    return torch._C._get_flash_sdp_enabled(), torch._C._get_math_sdp_enabled()


def is_observed() -> bool:
    """Whether a tracer, a torch.func transform or forward-mode AD would have to follow the next op."""
    in_transform = torch._C._functorch.peek_interpreter_stack() is not None
    return in_transform or in_dual_level() or torch._C._get_tracing_state() is not None


def in_dual_level() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def symbols_are_known_to_vary() -> bool:
    """Without dynamic=True, Dynamo makes a number symbolic only after it has seen it change."""
    return torch._dynamo.config.assume_static_by_default


def run_on_cpu(op: OpOverload, *arguments: Any) -> Any:
    """The operator's CPU kernel, even if it has no tensor to dispatch on."""
    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *arguments)


def schema_text(op: OpOverload) -> str:
    return str(op._schema)


def named_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by their names in the schema, defaults included."""
    schema = op._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema if argument.has_default_value()}
    return {**defaults, **{argument.name: value for argument, value in zip(schema, args, strict=False)}, **kwargs}


def sdpa_is_fused(arguments: Mapping[str, Any], dropout: float) -> bool:
    """Whether eager SDPA surely gives its operands, uncopied, to a fused kernel, by the rules in ATen's sdp_utils."""
    query, key, value, mask = (arguments[name] for name in ("query", "key", "value", "attn_mask"))
    if query.dim() != 4 or query.device.type not in ("cpu", "cuda"):
        return False
    if query.device.type == "cuda":
        head_size = size_expr(query.size(3))
        takes = query.itemsize <= 4 and head_size.is_Integer and head_size % 8 == 0 and not arguments["enable_gqa"]
    else:
        takes = not dropout
    shared = (0, 3) if arguments["enable_gqa"] else (0, 1, 3)
    return (
        bool(takes)
        and all(t.dim() == 4 and size_expr(t.stride(3)) == 1 for t in (query, key, value))
        and all(size_expr(t.size(dim)) == size_expr(query.size(dim)) for t in (key, value) for dim in shared)
        and (mask is None or (mask.dim() in (2, 4) and not mask.requires_grad))
    )


def autocast_switches() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The two functions by which a Dynamo graph enters and leaves an autocast region."""
    return private("torch.amp._enter_autocast"), private("torch.amp._exit_autocast")


@contextlib.contextmanager
def _without_saved_tensor_hooks() -> Iterator[None]:
    is_tracing = private("torch._C._autograd._saved_tensors_hooks_set_tracing")
    before = is_tracing(True)
    try:
        yield
    finally:
        is_tracing(before)


@contextlib.contextmanager
def unseen_by_user() -> Iterator[None]:
    """Suspend the caller's saved-tensor hooks, function and dispatch modes, and anomaly detection."""
    modes = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    try:
        with _without_saved_tensor_hooks(), _disable_current_modes(), torch.autograd.set_detect_anomaly(False):
            yield
    finally:
        for mode in reversed(modes):
            torch.overrides._push_mode(mode)


@contextlib.contextmanager
def in_this_thread(mode: TorchDispatchMode) -> Iterator[None]:
    """`with mode` also sets flags of the whole process, which threads that overlap would leave set."""
    private("torch.utils._python_dispatch._push_mode")(mode)
    try:
        yield
    finally:
        private("torch.utils._python_dispatch._pop_mode")()


@contextlib.contextmanager
def faking(fake_mode: FakeTensorMode) -> Iterator[None]:
    """Run ops on fake tensors as Dynamo does."""
    with torch.inference_mode(False), fake_mode, enable_python_dispatcher():
        yield


def trace_before_autograd(function: Callable[..., Any], inputs: Sequence[Any]) -> torch.fx.GraphModule:
    """Trace on fake tensors to ATen ops, with SDPA and the other composite ops left whole."""
    return make_fx(function, pre_dispatch=True)(*inputs)


@contextlib.contextmanager
def autograd_inside_op() -> Iterator[None]:
    """The dispatcher switches autograd off inside an operator; this switches it on again."""
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(_without_saved_tensor_hooks())
        yield


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """`unseen_by_user`, for real tensors. It also closes any vmap that is left open."""
    depth = torch._C._functorch.get_dynamic_layer_stack_depth()
    try:
        with unseen_by_user():
            yield
    finally:
        torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)


def is_tracing(values: Sequence[Any]) -> bool:
    """Whether a compiled graph is being called only for its shapes, as DDP does with each of its pieces."""
    return active_fake_mode() is not None or any(isinstance(value, FakeTensor) for value in values)


_adds_guards = contextvars.ContextVar("attnpass_adds_guards", default=True)


@contextlib.contextmanager
def without_guards() -> Iterator[None]:
    """For work on a copy of the graph, which must not decide when the real one is recompiled."""
    context = TracingContext.try_get()
    shapes = context.fake_mode.shape_env if context is not None and context.fake_mode is not None else None
    token = _adds_guards.set(False)
    try:
        with contextlib.nullcontext() if shapes is None else shapes.suppress_guards():
            yield
    finally:
        _adds_guards.reset(token)


_collected_guards = contextvars.ContextVar[list[Callable[[], bool]] | None]("attnpass_guards", default=None)


@contextlib.contextmanager
def collected_guards() -> Iterator[list[Callable[[], bool]]]:
    """For a graph that Dynamo did not trace."""
    guards: list[Callable[[], bool]] = []
    token = _collected_guards.set(guards)
    try:
        yield guards
    finally:
        _collected_guards.reset(token)


def recompile_unless(still_valid: Callable[[], bool], description: str) -> None:
    """Add a guard to the frame that Dynamo is compiling, or to those that `collected_guards` gathers."""
    if (collected := _collected_guards.get()) is not None:
        return collected.append(still_valid)

    def add(builder: Any, guard: Any) -> None:
        stack = [guard.user_stack] if torch.__version__ >= "2.11" else []
        builder.guard_manager.root.add_lambda_guard(lambda _frame: still_valid(), [description], *stack)

    if TracingContext.try_get() is not None and _adds_guards.get():
        install_guard(GlobalStateSource().make_guard(add))
    return None


def backend_names() -> list[str]:
    return torch._dynamo.list_backends(exclude_tags=())


def named_compiler(name: str) -> Compiler:
    compiler: Any = torch._dynamo.lookup_backend(name)
    return compiler


def inductor_option_names() -> list[str]:
    return torch._inductor.list_options()


def inductor_setting(name: str, options: Mapping[str, Any]) -> Any:
    return options.get(name, getattr(torch._inductor.config, name))


def inductor(mode: str | None, options: Mapping[str, Any]) -> Compiler:
    """Stock torch.compile's own wrapper, which validates options and which torch_npu patches."""
    compiler: Any = torch._TorchCompileInductorWrapper(mode, dict(options), None)
    return compiler


def captures_device_graphs(compiler: Compiler) -> bool:
    return bool(getattr(compiler, "config", {}).get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs))


def reset_device_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def cpp_compiler() -> list[str]:
    """The command, which may be several words, as in `ccache g++`."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    return shlex.split(get_cpp_compiler())


def uses_cxx11_abi() -> bool:
    return torch._C._GLIBCXX_USE_CXX11_ABI


def cpu_capabilities() -> Mapping[str, Any]:
    if hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu.get_capabilities()
    # torch 2.10 has only these.
    tests = {"avx512_bf16": "avx512_bf16", "amx_bf16": "amx_tile", "amx_fp16": "amx_fp16"}
    return {name: getattr(torch.cpu, f"_is_{test}_supported")() for name, test in tests.items()}


def _example_sizes(shape_env: Any) -> Any:
    return shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val  # 2.10
