"""SDPA on jagged tensors, as far as Dynamo traces it."""

import torch
import torch.nn.functional as F
from torch.fx import Node

from attnpass import compat
from attnpass.graph.builder import Builder
from attnpass.graph.nodes import argument, example, torch_name


def ragged_dim(node: Node) -> int | None:
    value = example(node)
    return compat.ragged_dim(value) if getattr(value, "layout", None) == torch.jagged and value.is_nested else None


def is_ragged_batch(node: Node) -> bool:
    """Whether the node is SDPA whose ragged dimension only counts problems of one size."""
    return torch_name(node) == "scaled_dot_product_attention" and ragged_dim(node) == 1 and example(node).dim() > 3


def unpack(node: Node, builder: Builder) -> None:
    """Call SDPA on the dense values, as torch does inside."""
    jagged, out = [x for x in node.all_input_nodes if ragged_dim(x)], example(node)
    with builder.editing(node, out.offsets(), out.requires_grad):
        values = {x: builder.call("values", x) for x in jagged}
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: values.get(x, x))
        dense = builder.call(F.scaled_dot_product_attention, *args, **kwargs)
        whole = builder.call(compat.jagged_like, dense, argument(node, 0, "query"))
    builder.replace(node, whole)
    builder.graph.erase_node(node)
