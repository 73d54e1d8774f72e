"""Q, K and V of the calls that take them as [..., heads, tokens, features]."""

import math
from collections.abc import Sequence

import sympy
import torch
from torch.fx import Node

from attnpass import compat
from attnpass.errors import Declined
from attnpass.graph.nodes import example, is_plain
from attnpass.masks import algebra
from attnpass.masks.formula import Formula
from attnpass.masks.terms import Axis
from attnpass.site import Axes, Operand


def require_plain(nodes: Sequence[Node]) -> None:
    for value in map(example, nodes):
        if not is_plain(value):
            raise Declined("An operand is a tensor subclass, a nested tensor, or inside a torch.func transform.")
        if compat.depends_on_data(value):
            raise Declined("An operand's size depends on data.")
        if 0 in map(compat.size_expr, value.shape):
            raise Declined("An operand is empty.")


class HeadLayout:
    """Maps any number of leading dimensions onto one batch axis and one head axis."""

    def __init__(self, leading: Sequence[sympy.Expr], query: Formula, key: Formula, value: Formula) -> None:
        *self._batch_sizes, heads = leading or [sympy.S.One]
        self._rank = len(leading) + 2
        self.axes = Axes.of(sympy.sympify(math.prod(self._batch_sizes)), heads, query.shape[-2], key.shape[-2])
        if key.shape[-2] != value.shape[-2] or query.shape[-1] != key.shape[-1]:
            raise Declined("The sizes of Q, K and V are not known to agree.")
        kv_heads = {x.shape[-3] for x in (key, value) if len(x.shape) > 2} - {sympy.S.One}
        if len(kv_heads) > 1:
            raise Declined("K and V have different numbers of heads.")
        self._kv_head = Axis("h", kv_heads.pop() if kv_heads else 1)
        self._formulas = query, key, value

    def index(self, head: Axis, row: Axis, column: Axis) -> tuple[sympy.Expr, ...]:
        batch = algebra.unflatten(self.axes.batch.value, self._batch_sizes)
        return (*batch, head.value, row.value, column.value)[-self._rank :]

    def operands(self, dtype: torch.dtype) -> dict[str, Operand]:
        roles = {"query": (self.axes.head, self.axes.query)} | dict.fromkeys(
            ("key", "value"), (self._kv_head, self.axes.key)
        )
        operands = {}
        for (role, (head, token)), formula in zip(roles.items(), self._formulas, strict=True):
            feature = Axis("d", formula.shape[-1])
            term = formula.to(dtype).at(self.index(head, token, feature))
            operands[role] = Operand(term, (self.axes.batch, head, token, feature))
        return operands
