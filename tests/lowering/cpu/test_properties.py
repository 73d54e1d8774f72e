"""The two planned kernels, called as operators, against attention written out in float64."""

import ctypes
import math
import mmap
import random
from dataclasses import dataclass

import pytest
import torch

from attnpass.lowering.cpu import build, ops
from attnpass.lowering.cpu.flash import FEW_KEYS
from attnpass.lowering.planned import Flag
from attnpass.lowering.sliced import ops as sliced
from attnpass.masks.program import Opcode
from attnpass.plans import slices
from tests.harness import with_gradients

LOWEST = torch.finfo().min
ARITHMETICS = [
    (torch.float32, 0),
    (torch.float16, 0),
    (torch.bfloat16, 0),
    (torch.bfloat16, Flag.MATRIX_UNIT.value),
    (torch.bfloat16, int(Flag.MATRIX_UNIT | Flag.BFLOAT16_SCORES)),
]
COMPARE = {Opcode.ROW_AT_LEAST: torch.ge, Opcode.ROW_AT_MOST: torch.le, Opcode.ROW_EQUALS: torch.eq}


@pytest.fixture(autouse=True)
def _native_library():
    build.load()
    threads = torch.get_num_threads()
    torch.set_num_threads(3)  # so that work is shared out, and unevenly
    yield
    torch.set_num_threads(threads)


def strided(rng, *shape, dtype=torch.float32, tidy=False):
    """Random values in a random layout, perhaps with gaps. A tidy one is as models have it."""
    if tidy:
        result = torch.randn(shape).to(dtype)
        return rng.choice([result, result.transpose(1, 2).contiguous().transpose(1, 2)])
    order, gap = (
        rng.sample(range(4), 4) if rng.random() < 0.3 else rng.choice([[0, 1, 2, 3], [0, 2, 1, 3]]),
        rng.randint(0, 1),
    )
    storage = torch.randn([shape[dim] + gap for dim in order]).to(dtype)
    return storage.permute([order.index(dim) for dim in range(4)])[tuple(slice(gap, None) for _ in shape)]


def random_program(rng, shape, depth=2):
    """(code, operands, the dense mask that they stand for)"""
    batch, heads = (rng.choice([1, size]) for size in shape[:2])
    queries, keys = shape[2:]
    if depth and rng.random() < 0.5:
        (a, a_operands, a_mask), (b, b_operands, b_mask) = (random_program(rng, shape, depth - 1) for _ in range(2))
        if rng.random() < 0.6:
            return [*a, *b, Opcode.AND, 0], a_operands + b_operands, a_mask & b_mask
        return [*a, Opcode.NOT, 0, *b, Opcode.OR, 0], a_operands + b_operands, ~a_mask | b_mask
    if rng.random() < 0.6:
        opcode, chunk = rng.choice(list(COMPARE)), rng.choice([1, 1, 7, 90])
        rows = (torch.arange(queries)[:, None] + torch.randint(-20, 80, (batch, heads, 1, 1))) // chunk
        columns = (torch.randperm(keys) if rng.random() < 0.2 else torch.arange(keys)).view(1, 1, 1, -1) // chunk
        return [opcode, 0], [rows, columns], COMPARE[opcode](rows, columns)
    width = rng.choice([1, 1, 5, 128])
    table = strided(rng, batch, heads, rng.choice([1, queries]), math.ceil(keys / width)) < rng.choice([-1, 0.5, 9])
    return [Opcode.TABLE, width], [table], table.repeat_interleave(width, 3)[..., :keys]


@dataclass
class Case:
    code: list
    operands: list
    keep: torch.Tensor
    scale: float
    softcap: float
    fill: float
    flags: int

    def native(self, q, k, v, bias, sinks):
        plan = self._plan(ops.plan, q, k, bias)
        numbers = self.scale, self.softcap, self.fill, 0.0, self.flags
        out, row_max, log_sum = ops.attend_differentiable(q, k, v, bias, sinks, plan, None, *numbers)
        return out, (row_max + log_sum).clamp_min(-500)

    def sliced(self, q, k, v, bias, sinks):
        plan = self._plan(slices.PLAN, q, k, bias)
        numbers = self.scale, self.softcap, self.fill, self.flags, True
        out, row_max, log_sum = sliced.attend(q, k, v, bias, sinks, plan, self.operands, self.code, *numbers)
        return out, (row_max + log_sum).clamp_min(-500)

    def _plan(self, op, q, k, bias):
        by_distance = bool(self.flags & Flag.BIAS_BY_DISTANCE)
        return op(self.code, self.operands, None if bias is None else bias.detach(), by_distance, q.size(2), k.size(2))

    def reference(self, q, k, v, bias, sinks):
        k, v = (x.double().repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
        scores = q.double() @ k.mT * self.scale
        scores = torch.tanh(scores / self.softcap) * self.softcap if self.softcap else scores
        bias = scores.new_zeros(()) if bias is None else bias.double()
        if self.flags & Flag.BIAS_BY_DISTANCE:
            bias = bias[:, :, 0, torch.arange(q.size(2))[:, None] - torch.arange(k.size(2)) + k.size(2) - 1]
        hidden = self.fill + (bias if self.flags & Flag.HIDDEN_ADDS_BIAS else 0)
        hidden = torch.as_tensor(hidden + (scores if self.flags & Flag.HIDDEN_ADDS_SCORE else 0), dtype=torch.float64)
        scores = torch.where(self.keep, scores + bias, hidden)
        scores = scores.where(scores > 1.5 * LOWEST, -math.inf)  # float32 would have overflowed
        if sinks is not None:
            scores = torch.cat([scores, sinks.double().expand(*scores.shape[:3], 1)], -1)
        empty = (scores == -math.inf).all(-1, keepdim=True)
        scores = scores.masked_fill(empty, 0)
        out = scores.softmax(-1).masked_fill(empty, 0)[..., : k.size(2)] @ v
        return out, scores.logsumexp(-1).masked_fill(empty[..., 0], -math.inf).clamp_min(-500)


def random_case(seed, paired=False, long=False, short=False, many=False):
    """`paired` gives operands that the bfloat16 dot products take, and `long` enough keys to share out.

    `short` gives every count of rows and keys that goes in groups, laid out as models have them, and `many` enough
    heads of few keys that several make one task.
    """
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch, kv_heads, group = rng.randint(1, 2), rng.randint(1, 2), rng.randint(1, 3)
    queries, keys = (rng.choice([1, 2, 5, 16, 33, 63, 64, 65, 97, 130, 260]) for _ in range(2))
    keys = rng.choice([800, 1300]) if long else keys
    size, value_size = (rng.choice([1, 3, 8, 16, 20, 64, 70]) for _ in range(2))
    dtype = rng.choice([torch.float32] * 4 + [torch.bfloat16, torch.float16])
    if short:
        group, queries = rng.randint(1, 9), rng.randint(1, rng.choice([4, 24, 70]))
        keys = rng.randint(1, rng.choice([8, 64, 300]))
        size, value_size = (rng.choice([16, 32, 48, 80, 96, 144, 272]) for _ in range(2))
        dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16])
    if many:
        batch, kv_heads, group = rng.randint(4, 7), rng.randint(7, 13), rng.choice([1, 1, 3])
        keys, size, value_size = rng.randint(1, rng.choice([7, 64])), 16, 32
    if paired:
        dtype, size, value_size = torch.bfloat16, size + size % 2, value_size + value_size % 2
        size, value_size = size << short, value_size << (short and seed % 2)
    shape = (batch, kv_heads * group, queries, keys)
    code, operands, keep = random_program(rng, shape) if rng.random() < 0.8 else ([], [], torch.tensor(True))
    flags = sum(
        flag for flag in (Flag.HIDDEN_ADDS_SCORE, Flag.HIDDEN_ADDS_BIAS, Flag.TOKEN_MAJOR) if rng.random() < 0.5
    )
    bias, fill = None, rng.choice([-math.inf, -math.inf, LOWEST, -1500.0, -4.0])
    if rng.random() < 0.15:
        bias, flags = strided(rng, 1, shape[1], 1, queries + keys - 1), flags | Flag.BIAS_BY_DISTANCE
    elif rng.random() < 0.5:
        bias = strided(rng, *(rng.choice([1, n, n]) for n in shape)) * rng.choice([0, 1])
        bias = bias.masked_fill(
            torch.rand(bias.shape) < rng.choice([0, 0.3, 0.95]), rng.choice([-math.inf, LOWEST, -1500])
        )
    if paired and bias is None and fill in (-math.inf, -4.0):  # no score is so low that it would be rounded
        flags |= Flag.BFLOAT16_SCORES
    if not paired and seed % 5 == 0:
        flags |= Flag.WIDE_OUTPUT
    tensors = [
        strided(rng, batch, shape[1], queries, size, dtype=dtype, tidy=paired or short),
        strided(rng, batch, kv_heads, keys, size, dtype=dtype, tidy=paired or short),
        strided(rng, batch, kv_heads, keys, value_size, dtype=dtype, tidy=paired or short),
        bias,
        torch.randn(1, shape[1], 1, 1) if rng.random() < 0.2 else None,
    ]
    case = Case([int(x) for x in code], operands, keep, size**-0.5, rng.choice([0.0, 0.0, 2.0]), fill, int(flags))
    return case, [None if x is None else x.requires_grad_() for x in tensors]


def assert_near(got, want, case, tensors, seed):
    faint = case.fill == -1500 or (tensors[3] is not None and (tensors[3] == -1500).any())
    tolerance = {torch.float32: 5e-4 if faint else 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[tensors[0].dtype]
    for ours, exact in zip(got, want, strict=True):
        error = (ours.double() - exact.double()).abs().max()
        assert error <= tolerance * max(exact.abs().max(), 3), f"seed {seed}"


@pytest.mark.parametrize(
    ("kernel", "seeds", "kind"),
    [
        ("native", 400, ""),
        ("native", 120, "paired"),
        ("native", 60, "matrix unit"),
        ("native", 100, "long"),
        ("native", 250, "short"),
        ("native", 60, "many"),
        ("native", 100, "short paired"),
        ("sliced", 150, ""),
    ],
)
def test_outputs_and_gradients_equal_brute_force(kernel, seeds, kind):
    torch.set_num_threads(24 if kind == "long" else 3)
    for seed in range(seeds):
        case, tensors = random_case(
            seed,
            paired="paired" in kind or kind == "matrix unit",
            long=kind == "long",
            short="short" in kind or kind == "many",
            many=kind == "many",
        )
        case.flags |= Flag.MATRIX_UNIT.value if kind == "matrix unit" else 0
        (got, got_grads), (want, want_grads) = (
            with_gradients(function, *tensors) for function in (getattr(case, kernel), case.reference)
        )
        assert_near((*got, *got_grads), (*want, *want_grads), case, tensors, seed)


@pytest.mark.parametrize("paired", [False, True])
def test_inference_for_sdpa_equals_brute_force(paired):
    for seed in range(150):
        case, tensors = random_case(seed, paired, short=seed % 3 > 0)
        plan = case._plan(ops.plan, tensors[0], tensors[1], tensors[3])
        numbers = case.scale, case.softcap, case.fill, 0.0, case.flags | Flag.MERGED_STATISTICS.value
        with torch.no_grad():
            assert_near(
                ops.attend(*tensors, plan, None, *numbers)[:1], case.reference(*tensors)[:1], case, tensors, seed
            )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize(("queries", "keys", "group"), [(100, 100, 1), (23, 23, 1), (7, 7, 3), (2, 2, 1), (6, 900, 2)])
def test_a_bad_key_reaches_only_the_queries_that_see_it(dtype, poison, queries, keys, group):
    for bad in {keys - 1, max(keys - 4, 1), keys * 3 // 10 + 1, keys * 2 // 3}:
        q, k, v = (torch.randn(1, heads, n, 16).to(dtype) for heads, n in ((group, queries), (1, keys), (1, keys)))
        keep = torch.ones(1, 1, queries, keys, dtype=torch.bool).tril(keys - queries).triu(-20)
        case = Case([int(Opcode.TABLE), 1], [keep], keep, 0.3, 0.0, -math.inf, 0)
        want = case.reference(q, k, v, None, None)[0]
        k[..., bad, 0] = v[..., bad, 3] = poison
        got, sees = case.native(q, k, v, None, None)[0], keep[..., bad].expand(1, group, -1)
        torch.testing.assert_close(got[~sees].double(), want[~sees], atol=2e-2, rtol=0)
        assert not got[sees].isfinite().all(-1).any()


@pytest.mark.parametrize(("keys", "reads_output"), [(1, False), (FEW_KEYS, False), (300, True)])
@pytest.mark.parametrize("flags", [0, Flag.MATRIX_UNIT.value])
def test_with_few_keys_backward_does_not_read_the_output(keys, reads_output, flags):
    q, k, v, grad = (torch.randn(1, 2, n, 16).bfloat16() for n in (150, keys, keys, 150))
    problem = q, k, v, None, None, None, None, 0.3, 0.0, None, 0.0, flags
    out, *statistics = ops.attend(*problem)
    want, got = (
        torch.ops.attnpass.attend_backward(grad, None, x, *statistics, False, *problem)[0] for x in (out, out + 1)
    )
    assert torch.equal(got, want) != reads_output


@pytest.mark.parametrize(("queries", "keys"), [(1, 200), (2, 9), (9, 9), (70, 30), (13, 200), (130, 130)])
@pytest.mark.parametrize(("dtype", "flags"), [ARITHMETICS[0], ARITHMETICS[-1]])
def test_dropout_is_the_same_choice_on_every_path_and_in_backward(queries, keys, dtype, flags):
    def attend(q, k, v):
        return ops.attend_differentiable(q, k, v, None, None, None, torch.tensor([5]), 0.3, 0.0, None, 0.25, flags)[0]

    def written_out(q, k, v):
        k, v = (x.float().repeat_interleave(3, 1) for x in (k, v))
        return (((q.float() @ k.mT * 0.3).softmax(-1) * kept) @ v).to(dtype)

    # Equal weights on the rows of a unit matrix show which ones are kept, in a call that goes in full panels.
    shown = attend(torch.zeros(2, 6, 256, 8), torch.zeros(2, 2, 256, 8), torch.eye(256).expand(2, 2, -1, -1))
    kept = shown[..., :queries, :keys] * 256
    tensors = [torch.randn(2, *x, 16, dtype=dtype, requires_grad=True) for x in ((6, queries), (2, keys), (2, keys))]
    tolerance = {"atol": 4e-2, "rtol": 2e-2} if flags else {}
    torch.testing.assert_close(with_gradients(attend, *tensors), with_gradients(written_out, *tensors), **tolerance)


@pytest.mark.parametrize(
    ("queries", "bias", "defers"), [(16, None, True), (16, 1.0, True), (16, -math.inf, False), (33, None, False)]
)
def test_torchs_kernel_gets_the_plain_calls_that_it_wins_on_a_matrix_unit(queries, bias, defers):
    case = Case([], [], torch.tensor(True), 0.3, 0.0, -math.inf, Flag.MATRIX_UNIT.value)
    tensors = [torch.randn(2, heads, n, 16) for heads, n in ((4, queries), (2, 90), (2, 90))]
    bias = bias and torch.randn(1, 4, 1, 90).index_fill(3, torch.tensor(5), bias)
    q, k, _, bias, _ = tensors = [None if x is None else x.bfloat16() for x in (*tensors, bias, None)]
    problem = *tensors, case._plan(ops.plan, q, k, bias), None, case.scale, 0.0, None, 0.0, case.flags
    for op in (ops.attend, ops.attend_differentiable):
        with torch.profiler.profile() as profile:
            out, row_max, log_sum = op(*problem)
        assert any("flash_attention_for_cpu" in x.name for x in profile.events()) == (defers and op is ops.attend)
        assert_near((out, row_max + log_sum), case.reference(*tensors), case, tensors, 0)


@pytest.mark.parametrize(("queries", "group"), [(1, 1), (1, 4), (5, 3), (70, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_caches_filled_from_and_to_any_slot(queries, group, dtype):
    edges = [0, 1, 63, 64, 65, 140, 192, 270, 449, 450]
    first, end = torch.tensor([(a, b) for a in edges for b in edges if a <= b]).T[..., None, None, None]
    keep = (first <= torch.arange(450)) & (torch.arange(450) < end)
    case = Case([int(Opcode.TABLE), 1], [keep], keep, 0.2, 0.0, -math.inf, 0)
    sizes = (2 * group, queries), (2, 450), (2, 450)
    tensors = [*(torch.randn(len(keep), *x, 64).to(dtype).requires_grad_() for x in sizes), None, None]
    (got, got_grads), (want, want_grads) = (with_gradients(f, *tensors) for f in (case.native, case.reference))
    assert_near((*got, *got_grads), (*want, *want_grads), case, tensors, 0)


@pytest.mark.parametrize(("queries", "keys"), [(1, 3), (9, 9), (3, 201)])
def test_a_bias_is_not_read_past_its_end_nor_used_past_its_rows(queries, keys):
    size = 4 * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + mmap.PAGESIZE)
    floats = torch.frombuffer(memory, dtype=torch.float32, count=size // 4).fill_(math.nan)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(floats.data_ptr() + size), mmap.PAGESIZE, 0)
    bias = floats[-2 * queries * (keys + 1) :].view(1, 2, queries, -1)[..., 1:].normal_()
    q, k, v = (torch.randn(3, 2, n, 16) for n in (queries, keys, keys))
    case = Case([], [], torch.tensor(True), 0.3, 0.0, -math.inf, 0)
    assert_near(case.native(q, k, v, bias, None), case.reference(q, k, v, bias, None), case, [q, k, v, bias], 0)


def test_backward_is_deterministic():
    case = Case([], [], torch.tensor(True), 0.3, 0.0, -math.inf, 0)
    tensors = [torch.randn(1, heads, 500, 16, requires_grad=True) for heads in (4, 1, 1)]
    first, *others = (with_gradients(case.native, *tensors, None, None)[1] for _ in range(5))
    assert all(all(map(torch.equal, first, other)) for other in others)


def test_fake_kernels_and_schemas_agree_with_the_real_ones():
    for seed in range(12):
        case, (q, k, v, bias, sinks) = random_case(seed)
        by_distance = bool(case.flags & Flag.BIAS_BY_DISTANCE)
        planning = case.code, case.operands, None if bias is None else bias.detach(), by_distance, q.size(2), k.size(2)
        numbers = case.scale, case.softcap, case.fill
        calls = {
            ops.plan: planning,
            slices.PLAN: planning,
            ops.attend_differentiable: (q, k, v, bias, sinks, ops.plan(*planning), None, *numbers, 0.0, case.flags),
            sliced.attend: (
                q,
                k,
                v,
                bias,
                sinks,
                slices.PLAN(*planning),
                case.operands,
                case.code,
                *numbers,
                case.flags,
                True,
            ),
        }
        for op, arguments in calls.items():
            results = torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))
            assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("shape", [(0, 4, 70), (2, 0, 70), (2, 4, 0)])
def test_an_empty_call_may_have_a_mask_over_many_keys(shape):
    keep = torch.ones(*shape, 64, dtype=torch.bool)
    case, k = Case([int(Opcode.TABLE), 1], [keep], keep, 0.3, 0.0, -math.inf, 0), torch.randn(shape[0], 1, 64, 16)
    assert case.native(torch.randn(*shape, 16), k, k, None, None)[0].shape == (*shape, 16)


def test_no_query_heads_give_gradients_of_zero():
    case = Case([], [], torch.tensor(True), 0.3, 0.0, -math.inf, 0)
    q, k = (torch.randn(1, heads, 3, 16, requires_grad=True) for heads in (0, 2))
    assert not torch.autograd.grad(case.native(q, k, k, None, None)[0].sum(), k)[0].any()


@pytest.mark.parametrize(("dtype", "flags", "tolerance"), [(*ARITHMETICS[0], 1e-6), (*ARITHMETICS[-1], 1e-3)])
def test_long_strided_heads_wrap_around_the_packing_buffer(dtype, flags, tolerance):
    q, k, v = (torch.randn(1, n, 2, 8, dtype=dtype).transpose(1, 2) for n in (330, 17000, 17000))
    case = Case([], [], torch.tensor(True), 0.3, 0.0, -math.inf, flags)
    got, want = (f(q, k, v, None, None)[0].double() for f in (case.native, case.reference))
    torch.testing.assert_close(got, want, atol=tolerance, rtol=0)


def test_blocks_whose_steps_start_alike_each_get_their_own_keys():
    torch.set_num_threads(1)
    seen = torch.ones(1, 1, 5, 70, dtype=torch.bool)
    seen[..., ::2, 69] = seen[..., 1, 30] = seen[..., 3, 40] = False
    keep = seen.repeat_interleave(64, 2)
    case = Case([int(Opcode.TABLE), 1], [keep], keep, 0.3, 0.0, -math.inf, Flag.MATRIX_UNIT.value)
    tensors = [*(torch.randn(2, 2, n, 16).bfloat16().requires_grad_() for n in (320, 70, 70)), None, None]
    (got, got_grads), (want, want_grads) = (with_gradients(f, *tensors) for f in (case.native, case.reference))
    assert_near((*got, *got_grads), (*want, *want_grads), case, tensors, 0)
