"""The calls on which a variant of gpu_flash is checked and timed."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attnpass.lowering.cuda.flash import ops
from attnpass.lowering.cuda.flash.variant import Bias, Variant
from attnpass.lowering.planned import Flag
from attnpass.lowering.sliced import ops as sliced
from attnpass.masks.program import Opcode
from attnpass.plans import slices

_TOLERANCE = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}  # of the largest value
_AND = [int(Opcode.AND), 0]


class WrongValue(Exception):
    pass


class Trial:
    """Random operands for a variant, and a mask that the caller may narrow. It leaves torch's random stream alone."""

    def __init__(
        self, variant: Variant, backward: bool, device: torch.device, shape: tuple[int, int, int, int], group: int
    ) -> None:
        self.variant, self.backward, self.device = variant, backward, device
        self._generator = torch.Generator(device).manual_seed(0)
        batches, heads, queries, keys = shape
        bias_shapes = {Bias.BY_KEY: (1, keys), Bias.BY_DISTANCE: (1, queries + keys - 1), Bias.DENSE: (queries, keys)}
        self.tensors: list[Any] = [
            self.random(batches, queries, heads, variant.key_size).transpose(1, 2),
            self.random(batches, keys, heads // group, variant.key_size).transpose(1, 2),
            self.random(batches, keys, heads // group, variant.value_size).transpose(1, 2),
            self.random(1, 1, *bias_shapes[Bias(variant.bias)], dtype=variant.bias_dtype) if variant.bias else None,
            self.random(1, heads, 1, 1, dtype=torch.float32) if variant.has_sinks else None,
        ]
        self.grad = self.random(batches, heads, queries, variant.value_size)
        self.rows = torch.arange(keys - queries, keys, device=device).view(1, 1, -1, 1)
        self.keys = torch.arange(keys, device=device).view(1, 1, 1, -1)
        self.outline = [self.rows * 0, self.rows, self.rows * 0, self.keys * 0]
        self.code: list[int] = []
        self.operands: list[Tensor] = []
        self.numbers = variant.key_size**-0.5, 2.0 * variant.caps, -2048.0 if variant.fills else -math.inf
        self._seed = torch.ones(1, dtype=torch.int64, device=device) if variant.drops else None
        self._planning = variant.bias == Bias.BY_DISTANCE, queries, keys

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device).to(dtype or self.variant.dtype)

    def plan(self) -> tuple[Tensor, ...]:
        more = self.outline, self.numbers[2], bool(self.variant.flags & Flag.HIDDEN_ADDS_BIAS), self.backward
        return tuple(ops.plan(self.code, self.operands, self.tensors[3], *self._planning, *more))

    def ours(self, tilings: Sequence[int], plan: Sequence[Tensor], dropout: float = 0.0) -> list[Tensor]:
        inputs, attend = self._inputs(), ops.attend_differentiable if self.backward else ops.attend
        return self.with_gradients(attend(*inputs, *self.settings(tilings, plan, dropout))[0], inputs)

    def settings(self, tilings: Sequence[int], plan: Sequence[Tensor], dropout: float) -> tuple[Any, ...]:
        return *plan, self._seed, list(tilings), *self.numbers, dropout, self.variant.flags

    def reference(self) -> list[Tensor]:
        """The portable kernel in float32: SDPA on slices, and tensor ops for what SDPA lacks."""
        compare = [[int(x), 0] for x in (Opcode.ROW_AT_MOST, Opcode.ROW_AT_LEAST, Opcode.ROW_EQUALS)]
        code = [*self.code, *compare[0], *compare[1], *_AND, *compare[2], *_AND, *(_AND if self.code else [])]
        operands = [*self.operands, self.outline[0], self.keys, self.outline[1], self.keys, *self.outline[2:]]
        inputs = self._inputs(torch.float32)
        plan = slices.PLAN(code, operands, inputs[3] if inputs[3] is None else inputs[3].detach(), *self._planning)
        out = sliced.attend(*inputs, plan, operands, code, *self.numbers, self.variant.flags, False)[0]
        return self.with_gradients(out, inputs)

    def _inputs(self, dtype: torch.dtype | None = None) -> list[Any]:
        return [
            None if x is None else x.detach().to(dtype or x.dtype).requires_grad_(self.backward) for x in self.tensors
        ]

    def with_gradients(self, out: Tensor, inputs: Sequence[Tensor | None]) -> list[Tensor]:
        if not self.backward:
            return [out]
        return [out.detach(), *torch.autograd.grad(out, [x for x in inputs if x is not None], self.grad.to(out.dtype))]


def hard_case(
    variant: Variant, backward: bool, device: torch.device, queries: int, keys: int, dense: bool, group: int = 2
) -> Trial:
    """Ragged edges, grouped heads, and full, partial and hidden cells. A dense case also has empty rows."""
    trial = Trial(variant, backward, device, (2, 2, queries, keys), group)
    trial.outline = [trial.rows - 450, trial.rows, (trial.rows >= 70).long(), (trial.keys >= 70).long()]
    if dense:
        table = trial.random(2, 1, queries, keys) > 0
        table[0, :, :, 100:], table[1, :, 1] = True, False
        # An empty row's NaN would cover the gradients up.
        table[1, 0, 1, -queries] = bool(variant.flags & Flag.EMPTY_IS_NAN)
        trial.code = [int(Opcode.TABLE), 1, int(Opcode.ROW_EQUALS), 0, int(Opcode.OR), 0]
        trial.operands = [table, torch.where(trial.rows == keys - queries + 1, -1, trial.rows), trial.keys]
    return trial


def check(variant: Variant, backward: bool, device: torch.device, tilings: Sequence[int]) -> None:
    """Raises WrongValue unless the kernel agrees with the reference."""
    tolerance = _TOLERANCE[torch.float16 if variant.flags & Flag.TF32 else variant.dtype]
    # Beside a fill of thousands, float32 has four digits less for a score.
    tolerance = max(tolerance, 2e-3 * variant.fills)
    for queries, keys, dense in ((290, 333, False), (150, 290, True), (3, 1100, True)):
        trial = hard_case(variant, backward, device, queries, keys, dense)
        plan = trial.plan()
        results = zip(trial.ours(tilings, plan), trial.reference(), strict=True)
        for position, (got, want) in enumerate(results):
            error = float((got.float() - want).abs().max() / want.abs().max().clamp_min(1))
            if not error <= tolerance:
                what = "a gradient" if position else "the output"
                raise WrongValue(f"for {queries} queries {what} is off by {error:.2g} of its largest value.")
    if variant.drops:
        _check_dropout(hard_case(variant, backward, device, 290, 333, False), tilings)


def _check_dropout(trial: Trial, tilings: Sequence[int]) -> None:
    """With V all ones, the output is the weight that is kept, and V's gradient must add up to the same."""
    trial.tensors[2], trial.grad = torch.ones_like(trial.tensors[2]), torch.ones_like(trial.grad)
    whole, results = (trial.ours(tilings, trial.plan(), dropout) for dropout in (0.0, 0.3))
    kept = results[0].float().sum()
    if not abs(kept / whole[0].float().sum() - 1) < 0.05 or results[0].equal(whole[0]):
        raise WrongValue("dropout does not keep the mean.")
    if trial.backward and not abs(results[3].float().sum() / kept - 1) < 2e-3:
        raise WrongValue("backward drops other weights than forward.")


class Race:
    """One layer under a causal mask with a little padding. Layers share a plan and a mask, so those are made once."""

    HEADS = 32

    def __init__(self, variant: Variant, backward: bool, device: torch.device, length: int) -> None:
        self._trial = trial = Trial(variant, backward, device, (1, self.HEADS, length, length), group=1)
        trial.code, trial.operands = [int(Opcode.TABLE), 1], [trial.keys < length - 7]
        self.plan, self._plan, self.scores = trial.plan, trial.plan(), self.HEADS * length * length
        self._mask = trial.random(1, 1, length, length).masked_fill(trial.keys > trial.rows, -math.inf)

    def ours(self, tilings: Sequence[int], backward: bool = False) -> None:
        """Without autograd, which takes the host longer than this takes the GPU."""
        trial = self._trial
        arguments = *trial.tensors, *trial.settings(tilings, self._plan, 0.1 * trial.variant.drops)
        results = ops.attend(*arguments)
        if backward:
            torch.ops.attnpass.gpu_attend_backward(trial.grad, results[2], *results, False, *arguments)

    def sdpa(self) -> None:
        trial, (query, key, value) = self._trial, self._trial.tensors[:3]
        with torch.random.fork_rng([trial.device] * (trial.device.type == "cuda"), enabled=trial.variant.drops):
            F.scaled_dot_product_attention(query, key, value, self._mask, 0.1 * trial.variant.drops)
