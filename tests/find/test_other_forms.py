"""Forms of attention that libraries write: each with a kernel, or listed with its real reason."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.attention.varlen import varlen_attn

import attnpass
from tests.harness import Compiled, assert_same, check, padding, positions, qkv, with_gradients

KERNELS = ["cpu_flash", "sliced_sdpa"]
HIDDEN = ~padding(0, 31)[:, None, None] | torch.ones(70, 70).triu().bool()


def reasons(function, *args):
    (site,) = attnpass.explain(function)(*args).sites
    assert site.kernel is None
    return site.declined[0]


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo().min, -1e9])
@pytest.mark.parametrize(
    "zero", [lambda w, m: w.masked_fill(m, 0), lambda w, m: torch.where(~m, w, 0), lambda w, m: w * ~m]
)
def test_weights_that_are_zeroed_by_the_same_mask(zero, fill, kernel):
    def attend(q, k, v, hidden):
        return zero((q @ k.mT).masked_fill(hidden, fill).softmax(-1), hidden) @ v

    # A NaN times zero stays one, and would cover the gradients up.
    check(
        attend,
        *qkv(requires_grad=fill > -torch.inf or zero(torch.tensor(torch.nan), torch.tensor(True)).item() == 0),
        HIDDEN,
        expect=kernel,
        kernels=[kernel],
    )


@pytest.mark.parametrize(
    ("fill", "shift", "reason"), [(-torch.inf, 1, "another mask"), (-100.0, 0, "may have had some")]
)
def test_zeroed_weights_that_change_the_answer_are_left_alone(fill, shift, reason):
    def attend(q, k, v, hidden):
        after = hidden.roll(shift, -1) if shift else hidden
        return (q @ k.mT * 30).masked_fill(hidden, fill).softmax(-1).masked_fill(after, 0) @ v

    check(attend, *qkv(), HIDDEN, refusal=reason)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("fill", "hidden"), [(-torch.inf, HIDDEN), (torch.finfo().min, HIDDEN[:, :, -1:]), (-3.0, HIDDEN[:, :, -1:])]
)
def test_zeroed_weights_beside_a_bias_that_hides_keys_too(fill, hidden, kernel):
    def attend(q, k, v, bias, hidden):
        return (q @ k.mT + bias).masked_fill(hidden, fill).softmax(-1).masked_fill(hidden, 0) @ v

    inputs, bias = qkv(requires_grad=True), torch.randn(70, 70)
    bias[9] = torch.finfo().min
    compiled = check(attend, *inputs, bias.requires_grad_(), hidden, expect=kernel, kernels=[kernel])
    bias.detach()[8] = -torch.inf
    assert_same(compiled(*inputs, bias, hidden), attend(*inputs, bias, hidden))


def test_weights_that_are_multiplied_by_a_mask_of_the_keys():
    def attend(q, k, v, live):
        return ((q @ k.mT).softmax(-1) * live[:, None, None]) @ v

    check(attend, *qkv(requires_grad=True), padding(0, 31), expect="cpu_flash")


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_sink_in_the_first_column(kernel):
    def attend(q, k, v, sink):
        scores = (q @ k.mT).masked_fill(HIDDEN, -torch.inf)
        return torch.cat([sink.expand(2, 4, 70, 1), scores], -1).softmax(-1)[..., 1:] @ v

    check(attend, *qkv(requires_grad=True), torch.randn(4, 1, 1, requires_grad=True), expect=kernel, kernels=[kernel])


def test_a_long_mask_does_not_hide_its_site():
    def attend(q, k, v):
        region = torch.zeros(70)
        for r in range(5):
            region[14 * r : 14 * r + 14] = r
        apart = region[:, None] - region
        mask = apart.masked_fill(apart != 0, -100.0).masked_fill(apart == 0, 0.0)
        return (q @ k.mT + mask + mask + mask.T).softmax(-1) @ v

    check(attend, *qkv(requires_grad=True), expect="cpu_flash")


@pytest.mark.parametrize("reshape", [lambda x: x.unsqueeze_(2), lambda x: x.transpose_(1, 2)])
def test_an_output_that_is_reshaped_in_place(reshape):
    def attend(q, k, v):
        out = (q @ k.mT).softmax(-1) @ v
        before = out.sum(2)
        reshape(out)
        return before, out * 2

    check(attend, *qkv(requires_grad=True), expect="cpu_flash")


def test_an_empty_weight_that_the_call_never_uses():
    def attend(x, weights):
        separate = dict(zip(("q_proj_weight", "k_proj_weight", "v_proj_weight"), weights, strict=False))
        given = 16, 2, torch.empty(0), None, None, None, False, 0.0, weights[3], None
        return F.multi_head_attention_forward(
            x, x, x, *given, need_weights=False, use_separate_proj_weight=True, **separate
        )[0]

    check(attend, torch.randn(20, 2, 16, requires_grad=True), torch.randn(4, 16, 16) / 4, expect="cpu_flash")


def by_sequence(q, k, v, query_starts, key_starts, left, right):
    pieces = []
    for rows, keys in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        heads = [x[slice(*part)].transpose(0, 1) for x, part in ((q, rows), (k, keys), (v, keys))]
        i, j = positions(*heads[:2])
        ahead = j - i - (len(j) - len(i))
        keep = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
        pieces.append(F.scaled_dot_product_attention(*heads, keep).transpose(0, 1))
    return torch.cat(pieces)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 1)])
def test_varlen_attn_runs_on_the_cpu(window):
    inputs = [x[0].transpose(0, 1).detach().requires_grad_() for x in qkv(40, 50)]
    inputs += [torch.tensor(x, dtype=torch.int32) for x in ([0, 10, 12, 40], [0, 5, 20, 50])]
    compiled = Compiled(lambda *x: varlen_attn(*x, 30, 30, window_size=window))
    assert_same(with_gradients(compiled, *inputs), with_gradients(lambda *x: by_sequence(*x, *window), *inputs))
    assert (compiled.site.spelling, compiled.site.kernel) == ("varlen_attn", "cpu_flash")


@torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=())
def flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor]:
    return torch.zeros_like(q), q.new_zeros(0)


flash_attn_forward.register_fake(lambda q, *_: (torch.empty_like(q), q.new_empty(0)))


@pytest.mark.parametrize("softcap", [0.0, 2.0])
def test_flash_attns_operator_runs_on_the_cpu(softcap):
    def attend(q, k, v, slopes=None):
        return torch.ops.flash_attn._flash_attn_forward(q, k, v, 0.0, 0.3, True, -1, -1, softcap, slopes, False)[0]

    q, k, v = qkv(30, 20, kv_heads=1)
    scores = q @ k.mT * 0.3
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    want = scores.masked_fill(torch.ones(30, 20).triu(-9).bool(), -torch.inf).softmax(-1).nan_to_num() @ v
    compiled, tokens = Compiled(attend), [x.transpose(1, 2) for x in (q, k, v)]
    assert_same(compiled(*tokens), want.transpose(1, 2))
    assert compiled.site.kernel == "cpu_flash"
    assert "alibi_slopes" in reasons(attend, *tokens, torch.ones(4))


def test_a_mod_that_inductor_refuses_runs_unfused():
    def attend(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + torch.dot(q[b, h, i], v[b, h, j]) / 9)

    check(attend, *qkv(20), expect="unfused", compiler="inductor")


def test_each_softmax_between_two_products_is_listed_with_its_reason():
    def talking_heads(q, k, v, mix):
        return torch.einsum("bhij,hg->bgij", (q @ k.mT).softmax(-1), mix) @ v

    def broken(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        out = weights @ v
        torch._dynamo.graph_break()
        return out + 1, weights.shape

    assert "talking heads" in reasons(talking_heads, *qkv(), torch.randn(4, 4))
    assert "`cumsum`" in reasons(lambda q, k, v: (q @ k.mT).cumsum(-1).softmax(-1) @ v, *qkv())
    assert "`cumsum`" in reasons(lambda q, k, v: (q @ k.mT).softmax(-1).cumsum(-1) @ v, *qkv())
    assert f"graph break at {__file__}:{broken.__code__.co_firstlineno + 3}" in reasons(broken, *qkv())


@pytest.mark.parametrize(
    ("layer", "mix"),
    [
        ("linear", lambda x, weight: F.linear(x.permute(0, 2, 3, 1), weight).permute(0, 3, 1, 2)),
        ("conv2d", lambda x, weight: F.conv2d(x, weight[..., None, None])),
    ],
)
def test_heads_that_a_layer_mixes_are_listed(layer, mix):
    inputs = *qkv(20), torch.randn(4, 4)
    assert f"scores go through `{layer}`" in reasons(lambda q, k, v, w: mix(q @ k.mT, w).softmax(-1) @ v, *inputs)
    assert f"weights go through `{layer}`" in reasons(lambda q, k, v, w: mix((q @ k.mT).softmax(-1), w) @ v, *inputs)


def test_sdpa_on_a_jagged_tensor_is_listed():
    def attend(x):
        heads = x.transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads).values()

    x = torch.nested.nested_tensor([torch.randn(n, 2, 16) for n in (5, 30)], layout=torch.jagged)
    assert "jagged" in reasons(attend, x)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_sdpa_on_a_jagged_batch_gets_a_kernel(compiler):
    def attend(values, offsets):
        x = torch.nested.nested_tensor_from_jagged(values, offsets)
        return (F.scaled_dot_product_attention(x, x * 2, x, is_causal=True) + x).values()

    values = torch.randn(7, 2, 20, 16, requires_grad=True) / 2
    check(attend, values, torch.tensor([0, 2, 7]), expect="cpu_flash", compiler=compiler)
