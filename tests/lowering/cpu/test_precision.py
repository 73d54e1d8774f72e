"""How the native kernel rounds, in each of its arithmetics."""

import math

import pytest
import torch

from attnpass.lowering.cpu import build, ops
from attnpass.lowering.planned import Flag
from attnpass.masks.program import Opcode
from tests.harness import with_gradients
from tests.lowering.cpu.test_properties import ARITHMETICS, Case, _native_library, assert_near  # noqa: F401


@pytest.mark.parametrize(("queries", "keys"), [(1, 2), (9, 2), (9, 8), (3, 256), (128, 128)])
def test_bfloat16_results_are_rounded_as_torch_rounds(queries, keys):
    """Means of a few short numbers are often ties."""
    q, k = (torch.zeros(1, 2, n, 48, dtype=torch.bfloat16) for n in (queries, keys))
    v = torch.randint(128, 256, k.shape) * torch.randn(48).sign()
    v[..., 0, :4], v[..., 4] = torch.tensor([math.nan, -math.nan, math.inf, -math.inf]), torch.finfo(q.dtype).max / keys
    problem = q, k, v.bfloat16(), None, None, None, None, 1.0, 0.0, None, 0.0
    got, wide = (ops.attend(*problem, flags)[0] for flags in (0, Flag.WIDE_OUTPUT.value))
    torch.testing.assert_close(got, wide.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("dtype", "flags"), ARITHMETICS)
@pytest.mark.parametrize(
    ("queries", "keys", "size"), [(512, 2048, 64), (1, 4096, 128), (200, 200, 16), (30, 30, 64), (12, 900, 64)]
)
def test_error_is_at_most_twice_eagers(dtype, flags, queries, keys, size):
    q, k, v = (torch.randn(1, 2, n, size).to(dtype).requires_grad_() for n in (queries, keys, keys))
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def native(q, k, v):
        return ops.attend_differentiable(q, k, v, None, None, None, None, size**-0.5, 0.0, -math.inf, 0.0, flags)[0]

    def exact(*tensors):
        return sdpa(*(x.double() for x in tensors))

    def errors(function):
        (out, grads), (exact_out, exact_grads) = (with_gradients(f, q, k, v) for f in (function, exact))
        return torch.stack(
            [(a - b).double().norm() for a, b in zip((out, *grads), (exact_out, *exact_grads), strict=True)]
        )

    assert (errors(native) <= 2 * errors(sdpa)).all()


@pytest.mark.parametrize("dropout", [0.0, 0.01, 0.3])
@pytest.mark.parametrize("sharpness", [0.1, 6.0])
@pytest.mark.parametrize("keys", [57, 200])
def test_pairs_train_as_accurately_as_attention_written_in_bfloat16(dropout, sharpness, keys):
    """Means in K and V show any disagreement between the weights and the output."""

    def attend(q, k, v, flags=Flag.WIDE_OUTPUT | Flag.BFLOAT16_SCORES | Flag.MATRIX_UNIT):
        numbers = 0.125, 0.0, None, dropout, int(flags)
        return ops.attend_differentiable(q, k, v, None, None, None, torch.tensor([1]), *numbers)[0].to(q.dtype)

    def written_out(q, k, v):
        return ((q @ k.mT * 0.125).softmax(-1) * kept).to(q.dtype) @ v

    def gradients(function, dtype):
        return with_gradients(lambda *x: function(*x).bfloat16(), *(x.to(dtype) for x in tensors))[1]

    q, k, v = (torch.randn(1, 4, n, 64) for n in (128, keys, keys))
    kept = attend(q * 0, k, torch.eye(keys).expand(1, 4, -1, -1)) * keys
    tensors = [x.bfloat16().requires_grad_() for x in (q * sharpness, k + 3, v + 10)]
    ours, eagers = (gradients(function, torch.bfloat16) for function in (attend, written_out))
    for x, y, exact in zip(ours, eagers, gradients(written_out, torch.float64), strict=True):
        assert (x - exact).norm() <= 2 * (y - exact).norm()
    assert not torch.equal(attend(*tensors), attend(*tensors, Flag.WIDE_OUTPUT))


def test_statistics_that_a_caller_sees_keep_their_precision_with_pairs():
    case = Case([], [], torch.tensor(True), 0.3, 0.0, -math.inf, Flag.MATRIX_UNIT.value)
    tensors = *torch.randn(3, 1, 2, 128, 16).bfloat16(), None, None
    torch.testing.assert_close(case.native(*tensors)[1], case.reference(*tensors)[1].float())


@pytest.mark.parametrize("queries", [20, 48, 64])
def test_backward_recomputes_the_scores_exactly_when_threads_share_the_keys(queries):
    """With huge scores the last bit decides a weight."""
    case = Case([], [], torch.tensor(True), 1e8, 0.0, -math.inf, 0)
    q, k, v = (torch.randn(1, 1, n, 32).requires_grad_() for n in (queries, 1600, 1600))
    got, want = (torch.autograd.grad(f(q, k, v, None, None)[0].sum(), v) for f in (case.native, case.reference))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(("dtype", "flags"), ARITHMETICS)
@pytest.mark.parametrize("size", [32, 256, 576])
@pytest.mark.parametrize(("queries", "keys"), [(1, 300), (3, 300), (16, 64), (36, 300), (70, 90)])
def test_backward_recomputes_the_scores_exactly_whichever_operands_it_copies(flags, dtype, size, queries, keys):
    """Each row has one weight of exactly 1, so the gradient of V counts the rows."""
    q, k, v = (torch.randn(1, n, 8, size).to(dtype).transpose(1, 2).requires_grad_() for n in (queries, keys, keys))
    out = Case([], [], torch.tensor(True), 1e8, 0.0, -math.inf, flags).native(q, k, v, None, None)[0]
    assert torch.autograd.grad(out.sum(), v)[0][..., 0].float().sum() == 8 * queries


@pytest.mark.parametrize(("dtype", "flags"), ARITHMETICS[2:])
def test_rounding_keeps_a_nan_whose_bits_are_all_set(dtype, flags):
    tensors = [x.requires_grad_() for x in torch.randn(3, 1, 2, 128, 16, dtype=dtype)]
    bias = torch.zeros(1, 1, 128, 128)
    bias.view(torch.int32)[..., 3, 5] = -1
    case = Case([], [], torch.tensor(True), 0.3, 0.0, -math.inf, flags)
    (out, _), (_, *gradients) = with_gradients(case.native, *tensors, bias, None)
    assert out.isnan().any(-1).nonzero()[:, 2].tolist() == [3, 3]
    assert all(x.isnan().all() for x in gradients)


@pytest.mark.parametrize(("dtype", "flags"), ARITHMETICS[2:])
def test_pairs_that_look_like_subnormals_or_nans_are_copied_unchanged(dtype, flags):
    case = Case([], [], torch.tensor(True), 0.3, 0.0, -math.inf, flags)
    q, k, v = (x.requires_grad_() for x in torch.randn(3, 1, 128, 2, 32, dtype=dtype).relu().transpose(2, 3))
    torch.set_num_threads(1)  # the mode belongs to a thread
    try:
        torch.set_flush_denormal(True)
        got, want = (with_gradients(f, q, k, v, None, None) for f in (case.native, case.reference))
    finally:
        torch.set_flush_denormal(False)
    assert_near((*got[0], *got[1]), (*want[0], *want[1]), case, [q, k, v, None], 0)
    k.data[..., 5, 1] = -math.inf
    assert case.native(q + 1, k, v, None, None)[0].isfinite().all()


@pytest.mark.parametrize("size", [32, 80, 128])
@pytest.mark.parametrize(("group", "queries"), [(1, 1), (2, 1), (3, 1), (8, 1), (1, 7), (3, 6), (1, 32), (2, 77)])
@pytest.mark.parametrize("keys", [9, 42, 43, 44, 1001])
def test_bfloat16_inference_on_few_queries_is_as_accurate_as_sdpa(size, group, queries, keys):
    """Where it pairs the keys, the last one may have no partner."""
    q, k, v = (torch.randn(2, *x, size).bfloat16() for x in ((2 * group, queries), (2, keys), (2, keys)))
    keep = torch.ones(1, 1, queries, keys, dtype=torch.bool).tril(max(keys - queries, 0))
    case = Case([int(Opcode.TABLE), 1], [keep], keep, size**-0.5, 0.0, -math.inf, Flag.MERGED_STATISTICS.value)

    def ours():
        plan = case._plan(ops.plan, q, k, None)
        return ops.attend(q, k, v, None, None, plan, None, case.scale, 0.0, None, 0.0, case.flags)[0]

    exact = case.reference(q, k, v, None, None)[0]
    eager = torch.nn.functional.scaled_dot_product_attention(q, k, v, keep, enable_gqa=True)
    assert (ours() - exact).norm() <= 1.5 * (eager - exact).norm()
    v[..., -1, 3] = math.inf
    assert torch.equal(ours()[..., 3].isposinf(), keep[..., -1].expand(q.shape[:3]))
    assert not ours().isnan().any()


@pytest.mark.parametrize(("group", "queries"), [(1, 1), (4, 1), (1, 20), (1, 64)])
def test_equal_weights_give_a_constant_back_exactly(group, queries):
    q, kv = torch.zeros(2, 2 * group, queries, 64).bfloat16(), torch.full((2, 2, 220, 64), 3.5).bfloat16()
    for keys in range(1, 220):
        problem = q, kv[:, :, :keys], kv[:, :, :keys], None, None, None, None, 0.125, 0.0, None, 0.0
        assert ops.attend(*problem, Flag.MERGED_STATISTICS.value)[0].eq(3.5).all(), keys


@pytest.mark.skipif("-DATTNPASS_EMULATE_PAIRS" not in build.compiler_flags(), reason="test_build.py runs it with pairs")
@pytest.mark.parametrize(("rows", "keys", "rounds"), [(4, 9, True), (4, 900, True), (4, 8, False), (2, 900, False)])
def test_groups_round_their_weights_only_for_inference_with_enough_rows_and_keys(rows, keys, rounds):
    q, k, v = (torch.randn(1, 6, n, 64).bfloat16() for n in (rows, keys, keys))
    problem = q, k, v, None, None, None, None, 0.125, 0.0, None, 0.0
    exact = ops.attend(*problem, 0)[0]
    assert torch.equal(ops.attend(*problem, Flag.MERGED_STATISTICS.value)[0], exact) != rounds
    assert torch.equal(ops.attend_differentiable(*problem, Flag.MERGED_STATISTICS.value)[0], exact)


def test_only_inference_gives_sdpa_rough_sums():
    q, k, v = torch.randn(3, 1, 2, 128, 16).bfloat16()
    problem = q, k, v, None, None, None, None, 0.3, 0.0, None, 0.0, int(Flag.MATRIX_UNIT | Flag.MERGED_STATISTICS)
    exact = Case([], [], torch.tensor(True), 0.3, 0.0, -math.inf, 0).reference(q, k, v, None, None)
    rough, fine = (op(*problem) for op in (ops.attend, ops.attend_differentiable))
    assert (rough[0] - exact[0]).norm() <= 1.2 * (fine[0] - exact[0]).norm()
    assert (fine[1] + fine[2] - exact[1]).abs().max() < 1e-5 < (rough[1] + rough[2] - exact[1]).abs().max()
