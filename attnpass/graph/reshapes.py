"""Turns `x.unsqueeze_(0)` and its like into views, because Dynamo records only the shape after them."""

from torch.fx import Node

from attnpass import compat
from attnpass.graph.builder import Builder
from attnpass.graph.nodes import example, is_plain, is_torch_call, name_of, written_by

_VIEWS = {"unsqueeze_", "squeeze_", "transpose_", "t_", "swapaxes_", "swapdims_"}


def is_reshape_in_place(node: Node) -> bool:
    return node.op == "call_method" and node.target in _VIEWS


def make_view(node: Node, builder: Builder) -> None:
    """Only for the one reshape of a tensor that the graph has just computed, and to which nothing else writes."""
    index, tensor = builder.index, node.all_input_nodes[0]
    if index.aliases(tensor)[0] is not tensor or not is_torch_call(tensor) or written_by(tensor):
        return
    if index.writers(tensor) != [node] or not is_plain(value := example(tensor)) or "rand" in name_of(tensor):
        return
    if any(index.reshapers(x) for x in tensor.all_input_nodes) or compat.depends_on_data(value):
        return
    with builder.editing(tensor, value, value.requires_grad):
        again = builder.call(tensor.target, *tensor.args, **tensor.kwargs)
        builder.graph.erase_node(builder.added.pop())
        with compat.faking(value.fake_mode):
            before = value.as_strided(example(again).shape, example(again).stride())
    tensor.replace_all_uses_with(node, lambda user: user > node)
    tensor.meta["example_value"], node.target = before, str(node.target).removesuffix("_")
