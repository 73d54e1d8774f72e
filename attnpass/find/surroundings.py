"""What lies between a softmax and the products around it, through ops that need not be understood."""

from collections import Counter
from collections.abc import Callable, Iterable

import torch
from torch.fx import Node

from attnpass.find.products import Product, as_product
from attnpass.graph.jagged import ragged_dim
from attnpass.graph.nodes import argument, example, is_torch_call, reads_values, shape_of, torch_name, value_readers

SOFTMAXES = ("softmax", "_softmax", "_safe_softmax", "special_softmax")
# Scores and weights go through a layer only to have their heads mixed.
_LAYERS = {*SOFTMAXES, "linear", "addmm", "conv1d", "conv2d", "conv3d", "embedding", "scaled_dot_product_attention"}
_MOST_NODES = 200


def _is_in_the_way(node: Node, softmax: Node) -> bool:
    if torch_name(node) not in ("linear", "conv2d") or example(node).dim() < 4:
        return not is_torch_call(node) or torch_name(node) in _LAYERS
    sizes = [Counter(shape_of(example(x))) for x in (softmax, node, argument(node, 0, "input"))]
    return not sizes[0] == sizes[1] == sizes[2]


def _nearest_products(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> tuple[list[Product], list[Node]]:
    """With the nodes on the way there."""
    products, seen = [], [start]
    for node in seen:
        for other in neighbours(node):
            if other in seen or len(seen) > _MOST_NODES or _is_in_the_way(other, start):
                continue
            if (product := as_product(other)) is not None:
                products.append(product)
            else:
                seen.append(other)
    return products, seen


def scores_before(softmax: Node) -> set[Node]:
    """The products of two activations that reach the softmax, and the nodes that carry them there."""

    def operands(node: Node) -> list[Node]:
        return [x for x in node.all_input_nodes if reads_values(node, x)]

    products, between = _nearest_products(softmax, operands)
    carriers = {x.node for x in products if not any(is_weight_matrix(example(operand)) for operand in x.operands)}
    for node in sorted(between):
        if not carriers.isdisjoint(operands(node)):
            carriers.add(node)
    return carriers


def products_after(node: Node) -> tuple[list[Product], list[Node]]:
    return _nearest_products(node, value_readers)


def is_weight_matrix(tensor: torch.Tensor) -> bool:
    """Scores against a learned matrix are a router's or a classifier's."""
    base = tensor if tensor._base is None else tensor._base
    return isinstance(base, torch.nn.Parameter) and base.dim() == 2


def why_needed_outside(user: Node) -> str:
    """The reason to give when this node, which is no op of the attention, takes its scores or weights."""
    if user.op != "output" or (line := line_of_graph_break(user)) is None:
        return "The attention weights or scores are also used elsewhere, or returned."
    return (
        f"A graph break at {line} makes the attention weights or scores outputs of this graph. "
        "Remove the break, or `del` those variables before it."
    )


def line_of_graph_break(output: Node) -> str | None:
    """Where Dynamo ended the graph early, if it did."""
    reason = getattr(output.graph.owning_module, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break or not reason.user_stack:
        return None
    return f"{reason.user_stack[-1].filename}:{reason.user_stack[-1].lineno}"


def jagged_heads_at_break(node: Node) -> str | None:
    """Dynamo may end a graph just before SDPA on jagged tensors. Their [batch, head, token, feature] shape shows it."""
    if ragged_dim(node) != 2 or example(node).dim() != 4:
        return None
    output = node.graph.output_node()
    is_first = node is next((x for x in output.all_input_nodes if getattr(example(x), "is_nested", False)), None)
    return line_of_graph_break(output) if is_first else None
