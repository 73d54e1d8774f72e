"""What must hold of a node before it can be read or replaced."""

from collections.abc import Sequence

from torch.fx import Node

from attnpass import compat
from attnpass.errors import Declined
from attnpass.graph.index import GraphIndex
from attnpass.graph.nodes import example, is_plain


def require_plain(nodes: Sequence[Node]) -> None:
    for value in map(example, nodes):
        if not is_plain(value):
            raise Declined("An operand is a tensor subclass, a nested tensor, or inside a torch.func transform.")
        if compat.depends_on_data(value):
            raise Declined("An operand's size depends on data.")
        if 0 in map(compat.size_expr, value.shape):
            raise Declined("An operand is empty.")


def require_replaceable(output: Node, index: GraphIndex) -> None:
    if index.reshapers(output):
        raise Declined("The output is reshaped in place, so its shape at the call is not on record.")
    if index.modes[output].forward_ad:
        raise Declined("No kernel has a forward-mode derivative.")
