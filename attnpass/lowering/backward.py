"""Keeps a kernel's backward pass right when the caller reuses a buffer, and when it is differentiated again."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from attnpass import compat
from attnpass.graph import operators
from attnpass.graph.builder import Builder
from attnpass.graph.nodes import example, storage_of

_NO_SECOND_DERIVATIVE = "This attention has no second derivative under attnpass. Run it without attnpass."


def copy_exposed_inputs(builder: Builder, kept_by_eager: Collection[Node]) -> None:
    """Give the nodes just added a copy of each tensor that backward may read and the caller may overwrite first."""
    index, kept = builder.index, set(map(storage_of, kept_by_eager))

    def is_exposed(node: Node) -> bool:
        return index.is_reachable(node) and storage_of(node) not in kept

    readers = [node for node in builder.added if _records_gradient(node) and not is_exposed(node)]
    seen = set(readers)
    for reader in readers:
        # A compiler may compute an operand again in backward, from the operand's own inputs.
        for operand in reader.all_input_nodes:
            if (
                operand not in seen
                and builder.made(operand)
                and _may_be_recomputed(operand)
                and not is_exposed(operand)
            ):
                seen.add(operand)
                readers.append(operand)
    for reader in sorted(readers):
        for operand in filter(is_exposed, reader.all_input_nodes):
            reader.replace_input_with(operand, builder.snapshot(operand, before=reader))


def _records_gradient(node: Node) -> bool:
    return any(isinstance(x, Tensor) and x.requires_grad for x in compat.tree_leaves(example(node)))


def _may_be_recomputed(node: Node) -> bool:
    return isinstance(example(node), Tensor) and getattr(node.target, "namespace", "") != "attnpass"


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        raise RuntimeError(_NO_SECOND_DERIVATIVE)


def first_order(gradients: Sequence[Any], sources: Sequence[Any]) -> tuple[Any, ...]:
    """The gradients, which depend on `sources`. Differentiating them again raises, and gives no wrong value."""
    if not torch.is_grad_enabled():
        return tuple(gradients)
    sources = [x for x in sources if isinstance(x, Tensor) and x.requires_grad]
    return tuple(_NoSecondDerivative.apply(x.detach(), *sources) if isinstance(x, Tensor) else x for x in gradients)


class _FirstOrderOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            raise RuntimeError(_NO_SECOND_DERIVATIVE)
        return gradient


# The same tensor, for code whose second derivative would be wrong. Backward raises under `create_graph=True`.
first_order_only = _FirstOrderOnly.apply
FIRST_ORDER_ONLY = operators.composite("first_order_only(Tensor(a) tensor) -> Tensor(a)", lambda x: first_order_only(x))
