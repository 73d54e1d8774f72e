"""What a single node of a Dynamo graph is and does."""

import operator
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from attnpass import compat

_WRITING_OPERATORS = {
    f"i{name}"
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
} | {"imatmul", "setitem"}
_TORCH_MODULES = {"torch", "torch.functional", "torch.nn.functional", "torch._tensor", "_operator"}
_TORCH_MODULES |= {"torch._C._nn", "torch._C._special", "torch._C._linalg"}
_COPIES = {"clone", "to", "dropout", "cat", "concat", "pad", "repeat", "repeat_interleave", "tile"}
_NEUTRAL_NUMBERS = {"add": 0, "sub": 0, "mul": 1, "div": 1, "truediv": 1, "pow": 1}
_METADATA_QUERIES = {"size", "sym_size", "dim", "numel", "sym_numel", "stride", "sym_stride", "is_contiguous"}


def example(argument: Any) -> Any:
    """The fake value that Dynamo recorded for a node, or for each node in a nested argument."""
    return torch.fx.node.map_arg(argument, lambda node: node.meta.get("example_value"))


def as_number(argument: Any) -> float:
    """A float argument's value. A symbolic one is specialised."""
    return float(example(argument))


def shape_of(tensor: torch.Tensor) -> tuple[sympy.Expr, ...]:
    return tuple(compat.size_expr(size) for size in tensor.shape)


def storage_of(node: Node) -> int | None:
    """Equal for nodes that share memory. None for a node that is no tensor."""
    value = example(node)
    return compat.storage_key(value) if isinstance(value, torch.Tensor) else None


def device_of(module: GraphModule) -> str:
    """The type of the accelerator that the graph uses, or "cpu"."""
    values = (example(node) for node in module.graph.nodes)
    devices = (value.device.type for value in values if isinstance(value, torch.Tensor))
    return next((device for device in devices if device not in ("cpu", "meta")), "cpu")


def is_plain(value: Any) -> bool:
    """An ordinary dense tensor: no subclass, no nesting, no torch.func wrapper."""
    return (
        isinstance(value, compat.FakeTensor)
        and value.layout == torch.strided
        and not value.is_nested
        and not compat.is_transformed(value)
    )


def name_of(node: Node) -> str:
    """One name for the method, function, operator and ATen spellings of a call."""
    if node.op == "call_method":
        name = str(node.target)
    elif node.op == "call_function":
        name = getattr(getattr(node.target, "overloadpacket", node.target), "__name__", "")
    else:
        return ""
    return name[2:-2] if name.startswith("__") else name


def is_torch_call(node: Node) -> bool:
    """Whether the node is a call to torch's own tensor API, as opposed to code that we know nothing about."""
    if node.op != "call_function":
        return node.op == "call_method"
    if isinstance(node.target, compat.OpOverload | compat.OpOverloadPacket):
        return str(node.target).startswith("aten.")
    return (
        node.target is getattr
        or getattr(node.target, "__module__", None) in _TORCH_MODULES
        or getattr(node.target, "__objclass__", None) in torch.Tensor.__mro__
    )


def is_flex(node: Node) -> bool:
    return isinstance(node.target, compat.HigherOrderOperator) and name_of(node) == "flex_attention"


def torch_name(node: Node) -> str:
    return name_of(node) if is_torch_call(node) else ""


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def reads_only_metadata(node: Node) -> bool:
    if node.target is getattr:
        return node.args[1] in ("shape", "dtype", "device", "ndim")
    return torch_name(node) in _METADATA_QUERIES


def reads_values(user: Node, node: Node) -> bool:
    """Whether `user` reads the values of its operand `node`, and not only the shape or dtype."""
    borrows = ("type_as", "to", "view_as", "expand_as", "reshape_as")
    return not reads_only_metadata(user) and (torch_name(user) not in borrows or user.args[0] is node)


def value_readers(node: Node) -> list[Node]:
    return [user for user in node.users if reads_values(user, node)]


def is_read(result: Node) -> bool:
    """Dynamo keeps dead code, such as a cast of a result that is then discarded."""
    seen: set[Node] = set()
    waiting = list(result.users)
    while waiting:
        node = waiting.pop()
        if not is_torch_call(node) or written_by(node) or "assert" in str(node.target):
            return True
        waiting += [user for user in node.users if user not in seen]
        seen.update(node.users)
    return False


def may_pass_through(node: Node) -> Node | None:
    """The operand of a copy or a trivial op, which a compiler may put in the node's place."""
    name, value = torch_name(node), example(node)
    if name in _NEUTRAL_NUMBERS:
        if not any(isinstance(x, int | float) and x == _NEUTRAL_NUMBERS[name] for x in node.args):
            return None
    elif name not in _COPIES:
        return None
    operands = (x for x in node.all_input_nodes if is_plain(example(x)) and is_plain(value))
    return next(
        (x for x in operands if (example(x).dtype, shape_of(example(x))) == (value.dtype, shape_of(value))), None
    )


def submodule(node: Node) -> GraphModule | None:
    """The subgraph that a get_attr node names, if it names one."""
    if node.op != "get_attr":
        return None
    value = operator.attrgetter(str(node.target))(node.graph.owning_module)
    return value if isinstance(value, GraphModule) else None


def written_by(node: Node) -> list[Node]:
    """The operands that the node may change in place. Errs towards too many."""
    if node.op not in ("call_function", "call_method", "call_module"):
        return []
    inputs, name = node.all_input_nodes, name_of(node)
    if isinstance(node.target, compat.HigherOrderOperator):
        bodies = [body for body in map(submodule, inputs) if body is not None]
        writes = not bodies or any(written_by(inner) for body in bodies for inner in body.graph.nodes)
        return inputs if writes else []
    if not is_torch_call(node):
        if isinstance(node.target, compat.OpOverload | compat.OpOverloadPacket):
            return inputs if compat.mutates(node.target) else []
        harmless = str(getattr(node.target, "__module__", "")).startswith(("torch._functorch", "torch._C.", "math"))
        return [] if harmless and not name.endswith("_") else inputs
    if node.kwargs.get("out") is not None:
        return _nodes_in(node.kwargs["out"])
    if name.endswith("_") and name not in ("and_", "or_", "not_"):
        return _nodes_in(node.args[0] if node.args else inputs)
    if name in _WRITING_OPERATORS or node.kwargs.get("inplace") or _passes_inplace(node):
        return inputs[:1]
    return inputs if name in ("batch_norm", "instance_norm") else []


def _passes_inplace(node: Node) -> bool:
    code = getattr(node.target, "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    return "inplace" in names and bool(argument(node, names.index("inplace"), "inplace"))


def _nodes_in(nested: Any) -> list[Node]:
    return [leaf for leaf in compat.tree_leaves(nested) if isinstance(leaf, Node)]


def holds_floats(node: Node) -> bool:
    """Whether any tensor among the node's results could carry a gradient."""
    values = compat.tree_leaves(example(node))
    return any(isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex()) for x in values)
