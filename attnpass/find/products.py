"""Matrix products in any spelling, as one labelled contraction."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from attnpass.graph.nodes import argument, as_number, example, torch_name


@dataclass(frozen=True)
class Product:
    """out = alpha * sum(operands[0] * operands[1] over the label `summed`) + beta * added"""

    node: Node
    operands: tuple[Node, Node]
    labels: tuple[tuple[str, ...], tuple[str, ...]]
    out: tuple[str, ...]
    summed: str
    added: Node | None = None
    alpha: float = 1.0
    beta: float = 1.0


def as_product(node: Node) -> Product | None:
    name = torch_name(node).removeprefix("linalg_")
    if name == "einsum":
        return _einsum(node)
    if name in ("matmul", "bmm", "mm") and "out" not in node.kwargs:
        return _matmul(node, argument(node, 0, "input"), argument(node, 1, "other" if name == "matmul" else "mat2"))
    if name == "baddbmm" and "out" not in node.kwargs:
        alpha, beta = (as_number(node.kwargs.get(key, 1)) for key in ("alpha", "beta"))
        # With beta = 0 the first argument is not read, and is often uninitialised.
        added = argument(node, 0, "input") if beta else None
        return _matmul(
            node, argument(node, 1, "batch1"), argument(node, 2, "batch2"), added=added, alpha=alpha, beta=beta
        )
    return None


def _leading(count: int) -> tuple[str, ...]:
    """Labels for broadcast dimensions, which line up from the right."""
    return tuple(str(dim) for dim in range(-count, 0))


def _matmul(node: Node, a: Any, b: Any, **scaling: Any) -> Product | None:
    ranks = [example(x).dim() - 2 for x in (a, b) if isinstance(example(x), torch.Tensor)]
    if len(ranks) != 2 or min(ranks) < 0:
        return None
    labels = (*_leading(ranks[0]), "m", "s"), (*_leading(ranks[1]), "s", "n")
    return Product(node, (a, b), labels, (*_leading(max(ranks)), "m", "n"), "s", **scaling)


def _einsum(node: Node) -> Product | None:
    equation, *rest = node.args
    operands: Any = rest[0] if len(rest) == 1 and isinstance(rest[0], list | tuple) else rest
    if not isinstance(equation, str) or len(operands) != 2:
        return None
    left, arrow, right = equation.replace(" ", "").partition("->")
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    a, b = (_labels(text, x) for text, x in zip(left.split(","), operands, strict=True))
    out = _labels(right, node)
    summed = set(a + b) - set(out)
    if len(summed) != 1 or not summed <= set(a) & set(b) or any(len(set(labels)) < len(labels) for labels in (a, b)):
        return None
    return Product(node, (operands[0], operands[1]), (a, b), out, summed.pop())


def _labels(subscripts: str, tensor: Node) -> tuple[str, ...]:
    before, _, after = subscripts.partition("...")
    return (*before, *_leading(example(tensor).dim() - len(before) - len(after)), *after)
