"""How a legal body reads the tensors and symbolic integers that its mod captured."""

import enum
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from attnpass.compat import mps as compat_mps
from attnpass.errors import Declined
from attnpass.lowering.mps import arithmetic, scalars, wide
from attnpass.lowering.mps.arithmetic import Value
from attnpass.lowering.mps.elements import Index
from attnpass.lowering.mps.scalars import Code, Scalar

aten = torch.ops.aten
DTYPES = (
    *(torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)
# A symbolic size or integer is guarded to stay below this, which leaves room for sums without limbs.
SYMBOLIC_LIMIT = 1 << 22


@torch.library.custom_op("attnpass::limbs", mutates_args=())
def _limbs(integers: torch.Tensor) -> torch.Tensor:
    """The same bits as int16, in one more dimension. The shader would round each element as it loads it."""
    copy = integers.clone(memory_format=torch.contiguous_format)
    return copy.view(-1).view(torch.int16).view(*integers.shape, integers.itemsize // 2)


@_limbs.register_fake
def _(integers: torch.Tensor) -> torch.Tensor:
    return integers.new_empty((*integers.shape, integers.itemsize // 2), dtype=torch.int16)


LIMBS = torch.ops.attnpass.limbs.default


class Form(enum.Flag):
    """What the graph around the body does to a capture before it passes it on."""

    UNCHANGED = 0
    SMALL_TENSOR = enum.auto()  # a symbolic integer becomes an int32 tensor
    LARGE_TENSOR = enum.auto()  # or an int64 one
    LIMBS = enum.auto()


@dataclass(frozen=True)
class Capture:
    position: int  # among the mod's own captures
    form: Form


@dataclass(frozen=True)
class Numbers:
    """Settles symbolic numbers. A dry run must not guard, or a site that it declines would still recompile."""

    guarding: bool

    def static(self, number: Any) -> Any:
        hint = compat_mps.hint(number)
        if hint is None:
            raise Declined("A size in it depends on data.")
        return type(hint)(number) if self.guarding else hint

    def is_small(self, number: int | torch.SymInt) -> bool:
        hint = compat_mps.hint(number)
        settled = number if self.guarding else hint
        return hint is not None and bool(settled > -SYMBOLIC_LIMIT) and bool(settled < SYMBOLIC_LIMIT)


class Captures:
    def __init__(self, code: Code, numbers: Numbers, last_placeholder: Node) -> None:
        self.code, self.numbers, self._last = code, numbers, last_placeholder
        self.placeholders: dict[Capture, Node] = {}

    def element(self, position: int, tensor: torch.Tensor, index: Index) -> Value:
        if tensor.dtype not in DTYPES:
            raise Declined(f"It reads a {tensor.dtype} tensor, which Metal has no type for.")
        if tensor.device.type != self.code.device.type:
            raise Declined("It reads a tensor on another device.")
        kind = arithmetic.kind_of_dtype(tensor.dtype)
        if kind is int and tensor.itemsize > 2:
            return self._wide(Capture(position, Form.LIMBS), tensor.dtype, index)
        node = self._load(Capture(position, Form.UNCHANGED), index)
        if kind is int:
            return self._integer(node, torch.iinfo(tensor.dtype).min, torch.iinfo(tensor.dtype).max)
        return Scalar(self.code, self.code.converted(node, float) if tensor.itemsize == 2 else node, kind)

    def symbolic(self, position: int, number: torch.SymInt) -> Value:
        if not self.numbers.is_small(number):
            return self._wide(Capture(position, Form.LARGE_TENSOR | Form.LIMBS), torch.int64, ())
        if compat_mps.shader_takes_symbolic_integers():
            given = self._load(Capture(position, Form.UNCHANGED), ())
            node = self.code.call(aten.scalar_tensor.default, given, dtype=torch.int32, device=self.code.device)
        else:
            self.code.note("symbolic_integer")
            node = self._load(Capture(position, Form.SMALL_TENSOR), ())
        return self._integer(node, 1 - SYMBOLIC_LIMIT, SYMBOLIC_LIMIT - 1)

    def _integer(self, node: Node, low: int, high: int) -> Value:
        return scalars.integer(self.code, self.code.converted(node, int), low, high)

    def _wide(self, capture: Capture, dtype: torch.dtype, index: Index) -> Value:
        half, info = 1 << wide.LIMB_BITS - 1, torch.iinfo(dtype)
        *lower, top = (
            self._integer(self._load(capture, (*index, limb)), -half, half - 1)
            for limb in range(info.bits // wide.LIMB_BITS)
        )
        unsigned = [scalars.bitwise(operator.and_, limb, 2 * half - 1) for limb in lower]
        return wide.from_limbs([*unsigned, top], info.min, info.max)

    def _load(self, capture: Capture, index: Index) -> Node:
        if capture not in self.placeholders:
            with self.code.graph.inserting_after(self._last):
                self._last = self.code.graph.placeholder(f"capture_{len(self.placeholders)}")
            self.placeholders[capture] = self._last
        node = self.placeholders[capture]
        return self.code.call(aten.index.Tensor, node, [self.code.node(i) for i in index]) if index else node
