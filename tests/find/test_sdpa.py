"""SDPA sites on each kernel."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tests.harness import Compiled, assert_same, check, padding, positions, qkv, with_gradients

on_each_kernel = pytest.mark.parametrize("kernel", ["cpu_flash", "sliced_sdpa", "sdpa"])


def left_padded_causal(length=70):
    return torch.ones(length, length, dtype=torch.bool).tril() & ~padding(0, 25, total=length)[:, None, None]


@on_each_kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fill", [None, -torch.inf, "lowest", -10000.0])
@pytest.mark.parametrize("lifted", [False, True])
def test_empty_rows_give_eagers_value(kernel, dtype, fill, lifted):
    fill = torch.finfo(dtype).min if fill == "lowest" else fill

    def spelled(keep):
        return keep if fill is None else torch.zeros(keep.shape, dtype=dtype).masked_fill(~keep, fill)

    def attend(q, k, v, mask):
        return sdpa(q, k, v, spelled(mask) if lifted else mask)

    inputs = *qkv(dtype=dtype), left_padded_causal() if lifted else spelled(left_padded_causal())
    compiled = Compiled(attend, kernels=[kernel], compiler="eager")
    # Beside -10000 a float32 score keeps three decimals.
    tolerance = {torch.float32: 2e-3 if fill == -10000 else 1e-5, torch.float16: 1e-2, torch.bfloat16: 4e-2}[dtype]
    torch.testing.assert_close(compiled(*inputs), attend(*inputs), atol=tolerance, rtol=0)
    assert compiled.site.kernel == kernel


@on_each_kernel
@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo().min])
def test_gradients_through_empty_rows_are_eagers(kernel, fill):
    mask = torch.where(left_padded_causal(), 0, fill)
    inputs = [x * 0.3 for x in qkv()]
    check(lambda *x: sdpa(*x), *(x.requires_grad_() for x in inputs), mask, kernels=[kernel], expect=kernel)


@on_each_kernel
def test_a_half_precision_fill_swallows_the_bias_that_is_added_to_it(kernel):
    def attend(q, k, v, keep, bias):
        return sdpa(q, k, v, torch.where(keep, 0, torch.finfo(q.dtype).min).half() + bias)

    check(
        attend, *qkv(dtype=torch.float16), left_padded_causal(), torch.randn(70).half(), kernels=[kernel], expect=kernel
    )


@on_each_kernel
def test_a_finite_fill_loses_to_a_large_score(kernel):
    q, k, v = qkv(130)
    k[:, :, 100] = q[:, :, 3] * 20000
    mask = torch.where(padding(64, 64, total=130), 0.0, -10000.0)[:, None, None]
    compiled = Compiled(lambda *x: sdpa(*x), kernels=[kernel])
    assert_same(compiled(q, k, v, mask)[:, :, 3], v[:, :, 100])


@on_each_kernel
@pytest.mark.parametrize(
    "shapes",
    [
        [(9, 8), (20, 8), (20, 5), (9, 20)],
        [(3, 9, 8), (3, 20, 8), (3, 20, 8), (3, 1, 20)],
        [(2, 3, 4, 9, 8), (2, 3, 4, 20, 8), (2, 3, 4, 20, 8), (2, 1, 1, 9, 20)],
        [(2, 4, 9, 8), (1, 1, 20, 8), (1, 1, 20, 8), (4, 9, 1)],
        [(1, 1, 9, 8), (2, 4, 20, 8), (20, 8), (1, 1, 9, 20)],
    ],
)
def test_any_rank_and_broadcasting(kernel, shapes):
    *inputs, mask = (torch.randn(shape, requires_grad=True) for shape in shapes)
    compiled = check(lambda q, k, v, m: sdpa(q, k, v, ~m), *inputs, mask > 0.5, kernels=[kernel], expect=kernel)
    assert compiled.site.kernel == kernel


@on_each_kernel
def test_the_output_keeps_eagers_strides(kernel):
    def attend(x, mask):
        q = x.view(2, 70, 4, 16).transpose(1, 2)
        out = sdpa(q, q, q, ~mask)
        return out, out.transpose(1, 2).view(2, 70, 64)

    inputs = torch.randn(2, 70, 64), left_padded_causal()
    assert check(attend, *inputs, kernels=[kernel], expect=kernel)(*inputs)[0].stride() == attend(*inputs)[0].stride()


@on_each_kernel
@pytest.mark.parametrize("inside", [False, True])
def test_autocast_casts_the_mask_too(kernel, inside):
    """float32's lowest value is -inf in bfloat16, so the empty rows are zeros and not the mean of V."""

    def attend(q, k, v, mask):
        with torch.autocast("cpu", torch.bfloat16, enabled=inside or torch.is_autocast_enabled("cpu")):
            return sdpa(q, k, v, mask)

    with torch.autocast("cpu", torch.bfloat16, enabled=not inside):
        check(attend, *qkv(), torch.where(left_padded_causal(), 0, torch.finfo().min), kernels=[kernel], expect=kernel)


@on_each_kernel
def test_dynamic_shapes_compile_once(kernel):
    def attend(q, k, v, pad):
        i, j = positions(q, k)
        cached = k.size(2) - q.size(2)
        return sdpa(q, k, v, (j <= i + cached) & (j > i + cached - 20) & pad[:, None, None], scale=0.3)

    compiled = Compiled(attend, dynamic=True, kernels=[kernel], compiler="inductor")
    for batch, queries, keys in [(3, 30, 70), (2, 64, 65), (5, 2, 600), (3, 129, 200)]:
        inputs = *qkv(queries, keys, batch, requires_grad=True), torch.rand(batch, keys) < 0.8
        assert_same(with_gradients(compiled, *inputs), with_gradients(attend, *inputs))
    assert len(compiled.graphs) == 1
    assert compiled.site.mask == "causal (bottom-right), window 20, key padding"


@on_each_kernel
def test_a_second_length_makes_k_and_v_dynamic_apart(kernel):
    compiled = Compiled(lambda q, k, v, mask: sdpa(q, k, v, ~mask), kernels=[kernel])
    for queries, keys in [(30, 70), (40, 65), (90, 200)]:
        inputs = *qkv(queries, keys), torch.rand(queries, keys) < 0.5
        assert_same(compiled(*inputs), sdpa(*inputs[:3], ~inputs[3]))
    assert [site.kernel for site in compiled.sites] == [kernel] * 2


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_symbolic_scale_is_followed(compiler):
    def attend(q, k, v, scale):
        return sdpa(q, k, v, scale=scale)

    compiled, inputs = Compiled(attend, dynamic=True, compiler=compiler), qkv()
    for scale in (0.3, 0.7, 0.1):
        assert_same(compiled(*inputs, scale), attend(*inputs, scale))


def test_the_output_may_be_changed_in_place():
    check(lambda q, k, v: sdpa(q, k, v, is_causal=True).mul_(2), *qkv(), compiler="inductor", expect="cpu_flash")


def test_under_inference_mode():
    with torch.inference_mode():
        check(lambda *x: sdpa(*x), *qkv(), left_padded_causal(), expect="cpu_flash")


def test_float64_goes_to_the_portable_kernel():
    site = check(
        lambda *x: sdpa(*x), *qkv(dtype=torch.float64, requires_grad=True), left_padded_causal(), expect="sliced_sdpa"
    ).site
    assert site.kernel == "sliced_sdpa"
    assert "too narrow" in site.declined[0]


def test_a_nan_in_a_hidden_value_reaches_no_row_that_eager_spares():
    q, k, v = qkv(128)
    v[:, :, 40] = torch.nan
    out = Compiled(lambda *x: sdpa(*x, is_causal=True))(q, k, v)
    assert out[:, :, :40].isfinite().all()
    assert out[:, :, 40:].isnan().all()


@pytest.mark.parametrize("queries", [1, 200])
def test_dropout_keeps_its_distribution(queries):
    def attend(q, k, v):
        return sdpa(q, k, v, dropout_p=0.25)

    q, k = torch.zeros(40000 // queries // 50, 2, queries, 8), torch.zeros(1, 2, 100, 8)
    v = torch.eye(100).expand(len(q), 2, 100, 100).clone().requires_grad_()
    compiled = Compiled(attend)
    weights = compiled(q, k, v)
    kept = (weights > 0).float()
    assert compiled.site.kernel == "cpu_flash"
    assert_same(weights, kept / 75)
    assert abs(kept.mean() - 0.75) < 0.005
    for dim in (dim for dim in range(4) if kept.size(dim) > 1):
        assert abs((kept * kept.roll(1, dim)).mean() - 0.75**2) < 0.008
    assert not torch.equal(weights, compiled(q, k, v))
    # Backward must see the same choice as forward.
    assert_same(torch.autograd.grad(weights.sum(), v)[0], weights.sum(2)[..., None].expand_as(v))


def test_the_portable_kernel_declines_dropout():
    compiled = Compiled(lambda *x: sdpa(*x, dropout_p=0.1), kernels=["sliced_sdpa", "sdpa"])
    compiled(*qkv())
    assert compiled.site.kernel == "sdpa"
    assert "dropout" in compiled.site.declined[0]


@pytest.mark.parametrize(
    "call",
    [
        lambda q, k, v: sdpa(q, k, v, torch.ones(70, 70, dtype=torch.int64)),
        lambda q, k, v: sdpa(q, k, v, torch.ones(70, 70, dtype=torch.float64)),
        lambda q, k, v: sdpa(q, k, v, torch.ones(70, 69, dtype=torch.bool)),
        lambda q, k, v: sdpa(q, k, v, torch.ones(3, 1, 70, 70, dtype=torch.bool)),
        lambda q, k, v: sdpa(q[0], k[0], v[0], torch.ones(70, 70, dtype=torch.bool), is_causal=True),
        lambda q, k, v: sdpa(q, k[:, :2], v[:, :2]),
        lambda q, k, v: sdpa(q, k[:, :3], v[:, :3], enable_gqa=True),
        lambda q, k, v: sdpa(q, k[..., :8], v),
        lambda q, k, v: sdpa(q, k.double(), v),
        lambda q, k, v: sdpa(q, k, v, dropout_p=1.5),
        lambda q, k, v: sdpa(q, k, v, torch.ones(70, dtype=torch.bool)),
    ],
)
def test_what_eager_rejects_is_still_rejected(call):
    with pytest.raises((RuntimeError, IndexError)):
        call(*qkv())
    with pytest.raises((RuntimeError, IndexError)):
        Compiled(call, strict=False, fullgraph=False)(*qkv())


@pytest.mark.parametrize(
    ("call", "inputs", "reason"),
    [
        pytest.param(
            lambda *x: sdpa(*x, is_causal=True),
            [*qkv(), left_padded_causal()],
            "Both",
            marks=pytest.mark.skipif(torch.__version__ >= "2.14", reason="torch refuses the call while tracing"),
        ),
        (lambda q, k, v: sdpa(q[:, :, :0], k, v), qkv(), "empty"),
        (lambda q, k, v: torch.vmap(sdpa)(q, k, v), qkv(), "transform"),
    ],
)
def test_unusual_calls_are_left_alone(call, inputs, reason):
    check(call, *inputs, refusal=reason)


def test_a_causal_bias_object_keeps_its_meaning():
    bias = causal_lower_right(5, 70)
    inputs = qkv(5, 70)
    assert_same(Compiled(lambda *x: sdpa(*x, bias), strict=False, compiler="eager")(*inputs), sdpa(*inputs, bias))


@pytest.mark.parametrize("dynamic", [False, True])
def test_chunks_that_do_not_divide_the_length_survive_inductor(dynamic):
    """Stock Inductor leaves the tail of each of these vectors unwritten, when it computes one alone."""

    def attend(q, k, v, live_chunks):
        i, j = positions(q, k)
        masks = i // 16 >= j // 16, live_chunks.repeat_interleave(16)[None, : k.size(2)]
        return [sdpa(q, k, v, mask) for mask in masks], torch.arange(q.size(2) + 3) // 20

    check(attend, *qkv(150), torch.arange(10) % 3 == 0, compiler="inductor", dynamic=dynamic, expect="cpu_flash")


@pytest.mark.parametrize("dynamic", [False, True])
def test_positions_wrap_around_under_inductor_as_in_eager(dynamic):
    """Stock Inductor writes past the end of the first mask, and gets the others wrong."""

    def attend(q, k, v):
        i, j = positions(q, k)
        hashed = i * 6364136223846793005 + j * 2862933555777941757 > 0
        masks = hashed, i.to(torch.uint8) - j.to(torch.uint8) < 100, (i * 3).to(torch.int8) >= j
        return [sdpa(q, k, v, mask) for mask in masks]

    check(attend, *qkv(130, 65), compiler="inductor", dynamic=dynamic, expect="cpu_flash")


@pytest.mark.parametrize("kernel", ["cpu_flash", "sliced_sdpa"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value_size", [64, 32])
@pytest.mark.parametrize("length", [30, 256])
def test_16_bit_gradients_are_as_accurate_as_eagers_when_v_has_a_mean(kernel, dtype, value_size, length):
    """With another size for V, eager computes in float32 and is far more accurate than its fused kernel."""

    def attend(q, k, v):
        return sdpa(q, k, v, is_causal=True)

    q, k, v = qkv(length, size=64, value_size=value_size, batch=1)
    inputs = [x.to(dtype).requires_grad_() for x in (q, k, v + 5)]
    exacts = with_gradients(lambda *x: attend(*x).to(dtype), *(x.double() for x in inputs))[1]
    gradients = (with_gradients(f, *inputs)[1] for f in (Compiled(attend, kernels=[kernel]), attend))
    for ours, eagers, exact in zip(*gradients, exacts, strict=True):
        assert (ours - exact).norm() <= 2 * (eagers - exact).norm()


@pytest.mark.parametrize("length", [7, 32, 60, 200])
@pytest.mark.parametrize("fill", [torch.finfo().min, -1e9])
def test_rows_that_a_huge_fill_swallows_get_eagers_gradients(length, fill):
    """In backward, eager's fused kernel gives every key of such a row a weight of one."""
    keep = torch.ones(length, length, dtype=torch.bool).tril() & (torch.arange(length) >= 3)
    check(lambda *x: sdpa(*x), *qkv(length, requires_grad=True), torch.where(keep, 0.0, fill), expect="cpu_flash")
