"""The arguments of a flex_attention node."""

from typing import Any, NamedTuple

from torch.fx import GraphModule, Node

from attnpass import compat
from attnpass.graph.nodes import example, submodule

_NO_BLOCK_MASK = 1 << 30  # the block size of the stand-in that flex_attention makes when it is given none


class FlexCall(NamedTuple):
    query: Node
    key: Node
    value: Node
    score_mod: Node
    blocks: tuple[Any, ...]  # BlockMask.as_tuple()
    scale: Any
    options: dict[str, Any]
    score_captures: tuple[Any, ...]
    mask_captures: tuple[Any, ...]

    @classmethod
    def of(cls, node: Node) -> "FlexCall":
        arguments: Any = node.args
        return cls(*arguments)

    @property
    def mask_mod(self) -> Node:
        return self.blocks[-1]

    @property
    def block_lists(self) -> tuple[Node, ...]:
        """Counts and indices of the partial blocks, and then of the full ones if there are any."""
        return tuple(node for node in self.blocks[2:6] if node is not None)

    @property
    def block_size(self) -> tuple[Any, ...]:
        return self.blocks[-3:-1]

    @property
    def has_block_mask(self) -> bool:
        return any(compat.size_expr(example(size)) != _NO_BLOCK_MASK for size in self.block_size)


def body_of(mod: Node) -> GraphModule:
    body = submodule(mod)
    assert body is not None
    return body
