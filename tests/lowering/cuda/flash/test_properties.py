"""gpu_flash, called as an operator, against attention written out in float64."""

import math
import random
from dataclasses import dataclass

import pytest
import torch

from attnpass.lowering.cuda.flash import ops
from attnpass.lowering.cuda.flash.variant import Variant, Work, candidates
from attnpass.lowering.planned import Flag
from tests.harness import with_gradients
from tests.lowering.cpu.test_properties import Case, assert_near, random_case
from tests.lowering.cuda.runs import DEVICE, ON_GPU, moved

SMALL = [32, 32, 4, 2, 255] * 3


@dataclass
class OnGpu:
    case: Case
    outline: list
    tilings: list
    dropout: float = 0.0

    def plan_arguments(self, q, k, bias):
        case, flags = self.case, self.case.flags
        sizes = bool(flags & Flag.BIAS_BY_DISTANCE), q.size(2), k.size(2)
        more = moved(self.outline), case.fill, bool(flags & Flag.HIDDEN_ADDS_BIAS), True
        return case.code, moved(case.operands), None if bias is None else bias.detach(), *sizes, *more

    def arguments(self, *tensors):
        case, tensors = self.case, [None if x is None else x.to(DEVICE) for x in tensors]
        plan = ops.plan(*self.plan_arguments(*tensors[:2], tensors[3]))
        seed = torch.tensor([5], device=DEVICE) if self.dropout else None
        return *tensors, *plan, seed, self.tilings, case.scale, case.softcap, case.fill, self.dropout, case.flags

    def __call__(self, *tensors):
        out, row_max, log_sum = ops.attend_differentiable(*self.arguments(*tensors))
        return out.cpu(), (row_max + log_sum).clamp_min(-500).cpu()


def no_outline(keys):
    return [torch.full((1, 1, 1, 1), x) for x in (0, keys - 1, 0, 0)]


def gpu_case(seed):
    """The CPU kernel's case, often with ranges and ids as well."""
    (case, tensors), rng = random_case(seed), random.Random(seed)
    if tensors[0].dtype == torch.bfloat16 and not ON_GPU:
        tensors[:3] = [x.detach().half().requires_grad_() for x in tensors[:3]]
    (batch, heads, queries, _), keys = tensors[0].shape, tensors[1].size(2)
    rows, columns, outline = torch.arange(queries).view(1, 1, -1, 1), torch.arange(keys), no_outline(keys)
    if rng.random() < 0.6:
        planes = rng.choice([1, batch]), rng.choice([1, heads]), 1, 1
        outline[0], outline[1] = rows - torch.randint(-5, 300, planes), rows + rng.choice([0, 70, 1 << 40])
        if chunk := rng.choice([0, 9, 128]):
            outline[2], outline[3] = rows // chunk << 33, columns.view(1, 1, 1, -1) // chunk << 33
        case.keep = case.keep & (columns >= outline[0]) & (columns <= outline[1]) & (outline[2] == outline[3])
    sizes = tensors[0].size(3), tensors[2].size(3)
    options = candidates(Variant.of(tensors[0].dtype, *sizes, None, False, 0.0, -math.inf, False, 0))
    # Small tiles take the interpreter long.
    return OnGpu(case, outline, [n for x in options for n in (rng.choice(x) if seed % 4 == 0 else x[0])]), tensors


@pytest.mark.parametrize("seed", [*range(24), *(pytest.param(x, marks=pytest.mark.slow) for x in range(24, 400))])
def test_outputs_and_gradients_equal_brute_force(seed):
    ours, tensors = gpu_case(seed)
    (got, got_grads), (want, want_grads) = (with_gradients(f, *tensors) for f in (ours, ours.case.reference))
    assert_near((*got, *got_grads), (*want, *want_grads), ours.case, tensors, seed)


def test_fake_kernels_and_schemas_agree_with_the_real_ones():
    for seed in range(3):
        ours, tensors = gpu_case(seed)
        planning = ours.plan_arguments(*moved([tensors[0], tensors[1], tensors[3]]))
        for op, arguments in ((ops.plan, planning), (ops.attend_differentiable, ours.arguments(*tensors))):
            results = torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))
            assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("queries", [4, 40])
def test_dropout_keeps_its_share_and_backward_repeats_it(queries):
    keys = 64
    ours = OnGpu(Case([], [], torch.tensor(True), 0.3, 0.0, -math.inf, 0), no_outline(keys), SMALL, dropout=0.25)
    q, k, v = (torch.randn(2, 4, n, keys, requires_grad=True) for n in (queries, keys, keys))
    kept = ours(q, k, torch.eye(keys).expand_as(v), None, None)[0] != 0
    assert abs(kept.float().mean() - 0.75) < 0.03
    assert not any(kept.select(dim, 0).equal(kept.select(dim, 1)) for dim in range(4))
    got = with_gradients(lambda *qkv: ours(*qkv, None, None)[0], q, k, v)
    want = with_gradients(lambda q, k, v: ((q @ k.mT * 0.3).softmax(-1) * kept / 0.75) @ v, q, k, v)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


def test_the_plan_lists_the_cells_that_a_window_touches():
    length, rows = 1000, torch.arange(1000, device=DEVICE).view(1, 1, -1, 1)
    outline = [rows - 255, rows, rows * 0, rows.mT * 0]
    lists = ops.plan([], [], None, False, length, length, outline, -math.inf, False, False)[0][0, 0].tolist()
    visited, _, _, *entries = lists[8]  # queries 512 to 575
    assert entries[:visited] == [256 + Work.RANGES, 320, 384, 448, 512 + Work.RANGES]
    assert sorted(x // 64 for x in entries[:16]) == list(range(16))
