"""Programs compiled for the CUDA target with default options."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._pytree import tree_leaves

import attnpass
from attnpass.lowering.cuda import flash
from attnpass.lowering.cuda.flash import launch, ops, verdict
from tests.fuzz import compare, programs
from tests.harness import assert_same, padding, qkv
from tests.lowering.cuda import fuzz
from tests.lowering.cuda.runs import ON_GPU, OnCuda, documents, hidden_by, indices, moved, needs_gpu, no_host_sync
from tests.pipeline.test_traps import LEFT_ALONE
from tests.support import traps
from tests.zoo import CASES

sdpa = F.scaled_dot_product_attention
without_gpu = pytest.mark.skipif(ON_GPU, reason="its tensors are made on the CPU")


def small(queries=140, keys=None, **options):
    return qkv(queries, keys, **{"heads": 2, "kv_heads": 1, "requires_grad": True} | options)


def packed_window(q, k, v, ids):
    i, j = indices(q, k)
    return sdpa(q, k, v, (j <= i) & (j > i - 50) & (ids[:, None, :, None] == ids[:, None, None]), enable_gqa=True)


def padded(q, k, v, live):
    return sdpa(q, k, v, live[:, None, None], enable_gqa=True)


def previewed(function, *args, **options):
    (site,) = attnpass.explain(function, target="cuda", **options)(*args).sites
    return site


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_new_lengths_and_documents_compile_nothing(compiler):
    compiled = OnCuda(packed_window, "gpu_flash", dynamic=True, compiler="inductor" if ON_GPU else compiler)
    for length in (140, 30):
        compiled.check(*small(length), documents([9, length - 9], [length]))
    assert len(compiled.graphs) == 1


@pytest.mark.parametrize("fill", [-torch.inf, "lowest", -10000.0, -3.0])
@pytest.mark.parametrize("spelling", ["added", "filled"])
def test_empty_rows_and_fills_that_scores_beat(spelling, fill):
    def attend(q, k, v, live):
        i, j = indices(q, k)
        return hidden_by(spelling, fill, q, k, v, (j <= i) & live[:, None, None])

    q, k, v = moved(qkv(140, heads=1, batch=1), "cpu")
    k[..., 139, :] = q[..., 70, :] * 5000  # in a hidden cell
    live = padding(130, total=140).flip(1)
    compiled = OnCuda(attend, "gpu_flash")
    torch.testing.assert_close(
        compiled(*moved((q, k, v, live))).cpu(), attend(q, k, v, live), atol=5e-3, rtol=0, equal_nan=True
    )
    assert compiled.site.kernel == "gpu_flash"


@without_gpu
@pytest.mark.parametrize("name", sorted(traps.CASES.keys() - LEFT_ALONE))
def test_trap_equals_eager(name):
    (function, calls), (same_function, same_calls) = traps.CASES[name](), traps.CASES[name]()
    compiled = OnCuda(same_function, "gpu_flash")
    for arguments, same_arguments in zip(calls, same_calls, strict=True):
        for want, got in zip(tree_leaves(function(*arguments)), tree_leaves(compiled(*same_arguments)), strict=True):
            assert_same(got.where(~want.isnan(), want) if name == "nan_in_padding" else got, want)
    assert {site.kernel for site in compiled.sites} == {"gpu_flash"}


@without_gpu
def test_random_programs():
    with fuzz.as_on_cuda():
        kernels = [compare.run_program(replace(programs.write_program(x), kernel="gpu_flash")) for x in range(12)]
    assert kernels.count("gpu_flash") >= 5


@pytest.mark.parametrize(
    "name",
    [
        "llama_packed_sdpa",
        "llama_left_padded_sdpa",
        "mistral_window_sdpa",
        "gemma2_softcap_eager",
        "gpt_oss_sinks_eager",
    ],
)
@torch.no_grad()
def test_it_is_the_default_for_models_with_masks(name):
    model, inputs = CASES[name]()
    assert {site.kernel for site in attnpass.explain(model, target="cuda")(**inputs).sites} == {"gpu_flash"}


@pytest.mark.parametrize(
    ("function", "kernel", "reason"),
    [
        (lambda q: sdpa(q, q, q), "sdpa", "full or plainly causal"),
        (lambda q: sdpa(q, q, q, torch.ones(70, 70, dtype=torch.bool).tril()), "sdpa", "full or plainly causal"),
        (lambda q: flex_attention(q, q, q, lambda s, b, h, i, j: s + i - j), "flex", "own BlockMask"),
        (lambda q: sdpa(*[q.double()] * 3, q[0, 0, :, :1].T > 0), "sdpa", "too narrow"),
        (lambda q: sdpa(*[q.repeat(1, 1, 1, 17)] * 3, q[0, 0, :, :1].T > 0), "sdpa", "above 256"),
        (lambda q: sdpa(*[q.repeat(1, 1, 1, 9)] * 3, q[0, 0, :, :1].T > 0), "sdpa", "float32 it is slow"),
        (lambda q: sdpa(q, q, q, q[:1, :, None, :, 0]), "sdpa", "bias but no mask"),
    ],
)
def test_what_it_declines(function, kernel, reason):
    site = previewed(function, qkv()[0])
    assert site.kernel == kernel
    assert reason in site.declined[0]


@pytest.mark.parametrize(("softcap", "kernel"), [(False, "sdpa"), (True, "gpu_flash")])
def test_where_it_does_not_pay_a_site_stays_on_sdpa_if_that_can_take_it(softcap, kernel):
    def attend(q, k, v, live):
        scores = (q @ k.mT).tanh() if softcap else q @ k.mT
        return scores.masked_fill(~live[:, None, None], -torch.inf).softmax(-1) @ v

    slow = verdict.Tuning((64, 32, 4, 2, 255) * 3, launch_cost=1e9)
    with mock.patch.object(flash, "_tuning", return_value=slow):
        assert previewed(attend, *qkv(), padding(70, 9)).kernel == kernel


@pytest.mark.parametrize(
    ("layers", "mode", "kernel"), [(1, None, "sdpa"), (4, None, "gpu_flash"), (1, "cudagraphs", "gpu_flash")]
)
def test_shared_plans_and_device_graphs_make_small_sites_pay(layers, mode, kernel):
    def model(q, k, v, live):
        for _ in range(layers):
            q = padded(q, k, v, live)
        return q

    scores = 2 * 4 * 128 * 70
    with mock.patch.object(flash, "_tuning", return_value=verdict.Tuning((64, 32, 4, 2, 255) * 3, plan_cost=scores)):
        report = attnpass.explain(model, target="cuda", compiler=mode)(*qkv(), padding(70, 9))
    assert {site.kernel for site in report.sites} == {kernel}


def test_an_expanded_bias_is_aligned_without_being_copied_out():
    bias = torch.randn(2, 1, 1, 71).expand(2, 4, 40, 71)
    aligned = launch._aligned(bias)
    assert aligned.untyped_storage().nbytes() == 2 * 72 * 4
    assert aligned[..., :71].equal(bias)


def test_a_long_window_takes_no_memory_for_its_mask():
    length, rows = 1 << 17, torch.empty(1, 1, 1 << 17, 1, device="meta", dtype=torch.int64)
    plan = ops.plan([], [], None, False, length, length, [rows, rows, rows, rows.mT], -torch.inf, False, True)
    assert sum(x.nbytes for x in plan) < 40 << 20
    compiled = OnCuda(packed_window, "gpu_flash").check(*small(), documents([140], [140]))
    assert compiled.largest_tensor() < 140 * 140


def test_a_recording_replays_right_on_other_values():
    """Fake tensors have no values, so tracing also proves that no operator but ours waits for one."""
    inputs, live = small(requires_grad=False), moved(padding(140, 3, total=140))
    (graph,) = OnCuda(padded, "gpu_flash").check(*inputs, live.cpu()).graphs
    given = dict(zip(["q", "k", "v", "live"], [*moved(inputs), live], strict=True))
    arguments = [given[node.name[2:-1]] for node in graph.graph.find_nodes(op="placeholder")]
    recording = make_fx(graph, tracing_mode="fake")(*arguments)
    assert not any(torch.Tag.cudagraph_unsafe in getattr(x.target, "tags", ()) for x in recording.graph.nodes)
    live.copy_(torch.rand(2, 140) < 0.5)
    assert_same(recording(*arguments)[0].cpu(), padded(*inputs, live.cpu()))


@needs_gpu
def test_device_graphs_follow_new_masks_without_a_sync():
    inputs = moved(small(300, requires_grad=False, dtype=torch.float16))
    with attnpass.use(kernels=["gpu_flash"]):
        compiled = torch.compile(padded, backend="attnpass", mode="reduce-overhead")
        for step in range(6):
            live = moved(torch.rand(2, 300) < 0.7)
            with no_host_sync() if step > 3 else torch.no_grad(), torch.no_grad():
                got = compiled(*inputs, live).clone()
            assert_same(got, padded(*inputs, live))


@pytest.mark.parametrize("shape", [(2, 1, 1, 70), (2, 70, 1)])
def test_a_shared_bias_gets_a_dense_gradient_when_torch_is_to_be_deterministic(shape):
    def attend(q, k, v, bias):
        return sdpa(q, k, v, bias, enable_gqa=True)

    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        compiled = OnCuda(attend, "gpu_flash").check(*small(70), torch.randn(shape, requires_grad=True))
    finally:
        torch.use_deterministic_algorithms(False)
    (call,) = (node for node in compiled.nodes() if node.target is ops.attend_differentiable)
    assert call.args[3].meta["example_value"].shape[2:] == (70, 70)


def test_large_attention_whose_padding_hides_nothing_reaches_sdpa(monkeypatch):
    monkeypatch.setattr(flash, "MIN_SCORES_TO_SYNC", 0)
    compiled, inputs = OnCuda(padded, "gpu_flash"), small(70, requires_grad=False, dtype=torch.float16)
    with mock.patch.object(ops, "_launched", wraps=ops._launched) as ours:
        compiled.check(*inputs, padding(70, 70))
        launches = ours.call_count
        compiled.check(*inputs, padding(70, 70))
        assert ours.call_count == launches
        compiled.check(*inputs, padding(70, 69))
        assert ours.call_count == launches + 1
