"""The emitted graphs: as goldens, on fake CUDA tensors, and through Inductor and its caches."""

import textwrap

import pytest
import torch
from expecttest import assert_expected_inline
from torch._dynamo.utils import counters
from torch._inductor import ir
from torch._inductor.utils import get_first_incompatible_cudagraph_node, is_cudagraph_unsafe_op
from torch.fx.experimental.proxy_tensor import make_fx

from attnpass import compat
from attnpass.compat import cuda
from attnpass.graph.nodes import name_of
from attnpass.lowering.cuda import ops
from attnpass.lowering.cuda.ops import PLANNED
from tests.harness import assert_same, padding, qkv, with_gradients
from tests.lowering.cuda.runs import ON_GPU, OnCuda, documents, hidden_by, indices, moved, needs_gpu
from tests.lowering.cuda.test_flex import packed_window
from tests.lowering.cuda.test_sdpa import causal_from_end
from tests.lowering.cuda.test_varlen import causal_padded, operands, packed, padded


def listing(module, after=""):
    """The calls by name. Those that restore the strides of eager's output are left out, as they differ by chip."""
    names = [name_of(node) for node in module.graph.nodes if node.op.startswith("call")]
    while names[-1] in ("permute", "clone"):
        names.pop()
    return textwrap.fill(" ".join(names[names.index(after) if after else 0 :]), 100)


def test_the_graphs_of_the_flash_routes():
    live, ids = padding(30, 12, total=30), documents([10, 20], [30])
    graphs = [
        OnCuda(causal_from_end).check(*operands(9, 30, kv_heads=2)).graphs[0],
        OnCuda(padded, "varlen").check(*operands(), live).graphs[0],
        OnCuda(packed, "varlen").check(*operands(), ids).graphs[0],
    ]
    assert_expected_inline(
        listing(graphs[0], "_scaled_dot_product_flash_attention"), """_scaled_dot_product_flash_attention getitem"""
    )
    assert_expected_inline(
        listing(graphs[1], "pack_keys"),
        """\
pack_keys getitem getitem getitem getitem getitem getitem flatten flatten flatten index_select where
index_select where arange mul _varlen_attn getitem unflatten permute where""",
    )
    assert_expected_inline(
        listing(graphs[2], "varlen_plan_reusable"),
        """varlen_plan_reusable getitem getitem varlen_attend getitem""",
    )


def test_the_graph_and_the_mods_of_flex():
    (graph,) = OnCuda(packed_window, "flex").check(*operands(256), documents([100, 156], [256])).graphs
    assert_expected_inline(
        listing(graph, "block_lists"),
        """\
block_lists getitem getitem getitem getitem getitem getitem getitem getitem snapshot flex_attention
getitem""",
    )
    assert_expected_inline(listing(graph.score_mod_0), """to""")
    assert_expected_inline(
        listing(graph.mask_mod_0), """to to ge add ge to getitem getitem eq logical_and logical_and"""
    )


def test_torchs_own_fake_kernels_take_our_varlen_calls_on_cuda():
    with compat.FakeTensorMode():
        query, starts = (
            torch.empty(60, 4, 16, dtype=torch.bfloat16, device="cuda"),
            torch.empty(3, dtype=torch.int32, device="cuda"),
        )
        live = torch.empty(2, 30, dtype=torch.bool, device="cuda")
        order, _, key_starts, seen = ops.pack_keys(live, live)
        problem = starts, key_starts, 30, 30, False
        out, log_sum_exp, state = cuda.varlen_op()(query, query, query, *problem, 0.25, [-1, -1])
        gradients = cuda.varlen_op(True)(out, query, query, query, out, log_sum_exp, *problem, state, 0.25, [-1, -1])
    assert (key_starts.shape, key_starts.dtype, order.shape, seen.shape) == ((3,), torch.int32, (60,), (2, 30))
    assert (log_sum_exp.shape, state.shape, state.dtype) == ((4, 60), (2,), torch.uint64)  # as a schedule saves them
    assert {(x.shape, x.device.type) for x in (out, *gradients)} == {(query.shape, "cuda")}


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="Dynamo traces CUDA tensors only in a CUDA build")
@pytest.mark.parametrize("kernel", ["varlen", "flex"])
def test_a_whole_compilation_on_fake_cuda_tensors(kernel):
    def attend(q, k, v, live):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, live)

    compiled = OnCuda(attend, kernel)
    with compat.FakeTensorMode(allow_non_fake_inputs=True):
        inputs = qkv(30, dtype=torch.bfloat16, device="cuda")
        out = compiled(*inputs, torch.empty(2, 1, 1, 30, dtype=torch.bool, device="cuda"))
    assert (compiled.site.kernel, out.shape, out.device.type) == (kernel, inputs[0].shape, "cuda")


@pytest.mark.parametrize(("function", "kernel"), [(padded, "varlen"), (causal_padded, "flex")])
def test_a_recording_replays_right_on_other_values(function, kernel):
    """As a device graph does, a trace freezes every decision that was made on the host."""
    inputs = operands(140, requires_grad=False)
    compiled = OnCuda(function, kernel).check(*inputs, padding(140, 3, total=140))
    (graph,) = compiled.graphs
    given = dict(zip(["q", "k", "v", "live"], moved([*inputs, padding(140, 3, total=140)]), strict=True))
    arguments = [given[node.name[2:-1]] for node in graph.graph.find_nodes(op="placeholder")]
    # Fake tensors have no values, so tracing also proves that nothing waits for one.
    recording = make_fx(graph, tracing_mode="fake")(*arguments)
    assert get_first_incompatible_cudagraph_node(recording) is None
    for live in (padding(1, 135, total=140), torch.rand(2, 140) < 0.5):
        given["live"].copy_(live)
        assert_same(recording(*arguments)[0].cpu(), function(*inputs, live))


def test_inductor_keeps_planned_calls_out_of_device_graphs():
    unsafe = {}

    def record(nodes):
        calls = [x.node for x in nodes if isinstance(getattr(x, "node", None), ir.FallbackKernel)]
        unsafe.update({call.op_overload: is_cudagraph_unsafe_op(call) for call in calls})
        return nodes

    def attend(q, k, v, ids):
        return padded(packed(q, k, v, ids), k, v, ids == 0)

    with torch._inductor.config.patch(_post_fusion_custom_pass=record, fx_graph_cache=False):
        OnCuda(attend, "varlen", compiler="inductor").check(*operands(), documents([10, 20], [30]))
    assert [unsafe[op] for op in (PLANNED.reusable_plan, PLANNED.attend, PLANNED.attend_backward)] == [True] * 3
    assert [unsafe[op] for op in (ops.pack_keys, cuda.varlen_op(), cuda.varlen_op(True))] == [False] * 3


def test_inductors_flex_kernel_obeys_the_blocks_and_is_cached():
    inputs = *qkv(300, kv_heads=2, requires_grad=ON_GPU), documents([128, 172], [5, 295])
    compiler = "inductor" if ON_GPU else "inductor_with_cpu_flex"
    OnCuda(packed_window, "flex", compiler=compiler).check(*inputs)
    torch.compiler.reset()
    hits = counters["aot_autograd"]["autograd_cache_hit"]
    OnCuda(packed_window, "flex", compiler=compiler).check(*inputs)
    assert counters["aot_autograd"]["autograd_cache_hit"] == hits + 1


def test_a_learned_bias_sums_its_gradient_in_float32():
    def attend(q, k, v, slopes):
        i, j = indices(q, k)
        return (q @ k.mT / 4 - slopes.sigmoid() * (i - j).abs() / 8).softmax(-1) @ v

    inputs = *qkv(140, dtype=torch.float16, requires_grad=True), torch.randn(4, 1, 1).half().requires_grad_()
    compiled = OnCuda(attend, "flex", compiler="inductor" if ON_GPU else "aot_eager")
    (_, ours), (_, exact) = (
        with_gradients(compiled, *moved(inputs)),
        with_gradients(attend, *(x.float() for x in inputs)),
    )
    assert compiled.site.kernel == "flex"
    assert all((x.cpu() - y).norm() < 0.01 * y.norm() for x, y in zip(ours, exact, strict=True))


@needs_gpu
@pytest.mark.parametrize("fill", ["lowest", -10000.0])
@pytest.mark.parametrize("window", [40, 200])
def test_fills_in_inductors_flex_kernel(fill, window):
    def attend(q, k, v, pad):
        i, j = indices(q, k)
        return hidden_by("added", fill, q, k, v, (j <= i) & (j > i - window) & pad[:, None, None]) + 1

    inputs = qkv(300, dtype=torch.bfloat16, requires_grad=ON_GPU)
    OnCuda(attend, "flex", compiler="inductor").check(*inputs, padding(0, 150, total=300).flip(1))
