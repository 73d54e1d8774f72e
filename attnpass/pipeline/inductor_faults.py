"""Edits and settings that keep off Inductor's graphs what it gets wrong."""

import torch
from torch.fx import Graph, Node

from attnpass.graph.operators import SNAPSHOT
from attnpass.passes.tokens.ops import list_rows

aten = torch.ops.aten
IS_BEFORE_2_13 = torch.__version__ < "2.13"


@torch.library.custom_op("attnpass::pattern_barrier", mutates_args=())
def _pattern_barrier(weights: torch.Tensor) -> torch.Tensor:
    return weights.clone()


_pattern_barrier.register_fake(torch.empty_like)
_BARRIER = torch.ops.attnpass.pattern_barrier.default
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16)


def settings_for(graph: Graph) -> dict[str, bool]:
    """Before torch 2.13, one fusion of a GPU's reductions crashes on a number of rows that depends on data."""
    is_packed = graph.find_nodes(op="call_function", target=list_rows)
    return {"triton.mix_order_reduction": False} if is_packed and IS_BEFORE_2_13 else {}


def raise_barriers(graph: Graph) -> None:
    """Every SDPA pattern runs from a softmax's division on to a product, so an op in between stops them all.

    They change results: they ignore which axis the softmax is over, for one.
    """
    for division in graph.find_nodes(op="call_function", target=aten.div.Tensor):
        if getattr(division.args[0], "target", None) is aten.exp.default:
            with graph.inserting_after(division):
                barrier = graph.call_function(_BARRIER, (division,))
            barrier.meta.update(division.meta)
            division.replace_all_uses_with(barrier, delete_user_cb=lambda user: user.target is not _BARRIER)


def lower_barriers(graph: Graph) -> None:
    for barrier in graph.find_nodes(op="call_function", target=_BARRIER):
        barrier.replace_all_uses_with(barrier.args[0])
        graph.erase_node(barrier)


def _comes_from_positions(node: Node) -> bool:
    """Whether a value is computed from aranges and sizes alone."""
    pending, seen = [node], {node}
    while pending:
        current = pending.pop()
        if current.op != "call_function" and isinstance(current.meta.get("val"), torch.Tensor):
            return False
        earlier = set(current.all_input_nodes) - seen
        pending += earlier
        seen |= earlier
    return True


def _may_wrap(node: Node) -> bool:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or not value.dim():
        return False
    if node.target is torch.ops.prims.convert_element_type.default and value.dtype in _NARROW_INTEGERS:
        return node.all_input_nodes[0].meta["val"].dtype in (torch.int32, torch.int64)
    factors = (user.args[1] for user in node.users if user.target is aten.mul.Tensor)
    summands = (user.args[1] for user in node.users if user.target in (aten.add.Tensor, aten.sub.Tensor))
    large = [(factors, 32), (summands, 62)]
    return value.dtype == torch.int64 and any(isinstance(x, int) and abs(x) >> bits for xs, bits in large for x in xs)


def store_wrapping_positions(graph: Graph) -> None:
    """Inductor computes positions from its loop counters. There uint8 does not wrap, and a hash overflows the loop."""
    _store(graph, [node for node in graph.nodes if _may_wrap(node) and _comes_from_positions(node)])


def store_all_positions(graph: Graph) -> None:
    """In the place of `loops.split_only_evenly`: no loop is split for a quotient of stored values."""
    _store(graph, graph.find_nodes(op="call_function", target=torch.ops.prims.iota.default))


def _store(graph: Graph, nodes: list[Node]) -> None:
    for node in nodes:
        with graph.inserting_after(node):
            stored = graph.call_function(SNAPSHOT, (node,))
        value = node.meta["val"]
        with value.fake_mode:
            stored.meta["val"] = value.new_empty(value.shape)
        node.replace_all_uses_with(stored, delete_user_cb=lambda user: user.target is not SNAPSHOT)
