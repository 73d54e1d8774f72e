import math

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnpass
from attnpass import lowering
from tests.harness import Compiled, assert_same, check, padding, positions, qkv, with_gradients
from tests.support.extensions import _unregistered  # noqa: F401


def window(attention):
    """Keep the last four keys."""
    cached = attention.keys - attention.queries
    attention.keep_where(lambda b, h, q, k: q + cached - k < 4)


def near(q, k):
    i, j = positions(q, k)
    return i + k.size(2) - q.size(2) - j < 4


def edited(edit, function, **options):
    attnpass.register_pass(edit, name="mine")
    return Compiled(function, **{"passes": ["default", "mine"], "compiler": "eager", **options})


@pytest.mark.parametrize("kernel", ["cpu_flash", "sliced_sdpa", "sdpa", "plain"])
def test_a_window_reaches_each_kernel(kernel):
    def expected(q, k, v):
        return sdpa(q, k, v, torch.ge(*positions(q, k)) & near(q, k), enable_gqa=True)

    compiled = edited(window, lambda *x: sdpa(*x, is_causal=True, enable_gqa=True), kernels=[kernel])
    arguments = qkv(12, kv_heads=2, requires_grad=True)
    assert_same(with_gradients(compiled, *arguments), with_gradients(expected, *arguments))
    assert (compiled.site.mask, compiled.site.rewrites, compiled.site.kernel) == ("causal, window 4", ["mine"], kernel)


def test_a_pass_runs_only_when_listed_as_in_a_config_file(tmp_path):
    attnpass.register_pass(window)
    assert check(lambda *x: sdpa(*x), *qkv(12), compiler="eager", expect="cpu_flash").site.rewrites == []
    (tmp_path / "settings.toml").write_text('passes = ["window"]')
    (site,) = attnpass.explain(lambda *x: sdpa(*x), config=tmp_path / "settings.toml")(*qkv(12)).sites
    assert site.rewrites == ["window"]


def test_a_mod_closes_over_dynamic_sizes():
    compiled = edited(window, lambda *x: sdpa(*x), dynamic=True, compiler="aot_eager")
    for q, k, v in (qkv(5, 12), qkv(7, 20)):
        assert_same(compiled(q, k, v), sdpa(q, k, v, near(q, k)))
    assert len(compiled.graphs) == 1


@pytest.mark.parametrize(("target", "kernel"), [("cpu", "flex"), ("mps", "flex"), ("mps", "unfused")])
def test_a_kernel_that_keeps_the_written_call_does_not_undo_the_pass(target, kernel):
    compiled, (q, k, v) = edited(window, lambda *x: flex_attention(*x), target=target, kernels=[kernel]), qkv(12)
    assert_same(compiled(q, k, v), sdpa(q, k, v, near(q, k)))


def test_a_site_that_no_fused_kernel_takes_keeps_the_edits():
    def soften(attention):
        attention.scale_by(0.5)
        attention.cap_scores(3)
        attention.add_bias(lambda b, h, q, k: torch.exp2(-1.0 - h) * (k - q))

    def attend(q, k, v, pad, scores=lambda x: x):
        hidden = scores(q @ k.mT).masked_fill(~pad[:, None, None], -1e9)
        return torch.cat([hidden, q[..., :1]], -1).softmax(-1)[..., :-1] @ v

    def expected(q, k, v, pad):
        i, j = positions(q, k)
        bias = torch.exp2(-1.0 - torch.arange(4))[:, None, None] * (j - i)
        return attend(q, k, v, pad, lambda x: 3 * (x / 6).tanh() + bias)

    compiled, arguments = edited(soften, attend, target="npu"), (*qkv(12, requires_grad=True), padding(9, 0, total=12))
    assert_same(with_gradients(compiled, *arguments), with_gradients(expected, *arguments))
    assert compiled.site.kernel == "plain"


def test_plain_gives_the_log_sum_exp_and_zeros_on_empty_rows():
    def attend(q, k, v, score_mod=None):
        return flex_attention(q, k, v, score_mod, return_lse=True)

    compiled = edited(lambda x: x.keep_where(lambda b, h, q, k: k < q), attend, kernels=["plain"])
    arguments = qkv(12)
    assert_same(compiled(*arguments), attend(*arguments, lambda s, b, h, q, k: torch.where(k < q, s, -math.inf)))


def test_a_finite_fill_does_not_open_the_causal_mask():
    def discourage(attention):
        attention.add_bias(lambda b, h, q, k: torch.where(k < 3, -2000.0, 0.0))

    compiled, (q, k, v) = edited(discourage, lambda *x: sdpa(*x, is_causal=True)), qkv(12, dtype=torch.float64)
    i, j = positions(q, k)
    assert_same(compiled(q, k, v), sdpa(q, k, v, torch.where(j <= i, torch.where(j < 3, -2000, 0), -math.inf).double()))


def test_passes_run_as_listed_and_ahead_of_the_built_in_ones():
    attnpass.register_pass(lambda x: x.keep_where(lambda b, h, q, k: k <= q), name="make_causal")
    attnpass.register_pass(lambda x: x.drop_mask(), name="unmask")
    compiled = Compiled(lambda *x: sdpa(*x), passes=["default", "unmask", "make_causal"], compiler="eager")
    arguments = qkv(12)
    assert_same(compiled(*arguments, torch.rand(12, 12) < 0.5), sdpa(*arguments, is_causal=True))
    assert compiled.site.rewrites == ["unmask", "make_causal", "causal_flag"]


def test_a_pass_chooses_sites_by_their_facts_and_declining_takes_its_edits_back():
    seen = []

    def picky(attention):
        seen.append((attention.causal, attention.queries, attention.keys, attention.kv_heads, attention.source.file))
        window(attention)
        raise attnpass.Declined("Not this one.")

    def attend(q, k, v):
        return sdpa(sdpa(q, k, v, is_causal=True), k, v)

    compiled, arguments = edited(picky, attend), qkv(5, 12)
    assert_same(compiled(*arguments), attend(*arguments))
    assert seen == [(True, 5, 12, 4, __file__), (False, 5, 12, 4, __file__)]


def test_a_changed_variable_recompiles():
    width = 2
    compiled = edited(lambda x: x.keep_where(lambda b, h, q, k: k < width), lambda *x: sdpa(*x))
    q, k, v = qkv(12)
    for width in (2, 2, 7):
        assert_same(compiled(q, k, v), sdpa(q, k[:, :, :width], v[:, :, :width]))
    assert len(compiled.graphs) == 2


TABLE = torch.ones(12, dtype=torch.bool)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda x: x.keep_where(lambda b, h, q, k: k <= q and k > 0), "in the place of `and`"),
        (lambda x: x.keep_where(lambda b, h, q, k: TABLE[k]), "elementwise arithmetic"),
        (lambda x: x.add_bias(lambda b, h, q, k: torch.rand(())), "elementwise arithmetic"),
        (lambda x: x.keep_where(lambda b, h, q, k: k - q), "needs a boolean"),
        (lambda x: x.scale_by(0), "positive number"),
        (lambda x: setattr(x, "dropout", 0.1), "would have no effect"),
        (lambda x: window(x) or True, "returns nothing"),
    ],
)
def test_a_failure_leaves_the_site_as_it_was_and_warns(edit, message):
    compiled, arguments = edited(edit, lambda *x: sdpa(*x), strict=False, compiler="aot_eager"), qkv(12)
    with pytest.warns(attnpass.AttnpassWarning, match=f"the pass mine failed.*{message}"):
        assert torch.equal(compiled(*arguments), sdpa(*arguments))


def test_strict_raises_for_a_site_that_cannot_be_edited():
    compiled = edited(window, lambda *x: flex_attention(*x, lambda s, b, h, q, k: s.sin()))
    with pytest.raises(BackendCompilerFailed, match="cannot be edited"):
        compiled(*qkv(12))


def test_unregistering_restores_the_tables_and_a_default_that_names_the_pass_is_an_error():
    kernels = lowering.kernel_names()
    attnpass.register_pass(window)
    attnpass.set_defaults(passes=["window"])
    attnpass.unregister("window")
    assert lowering.kernel_names() == kernels
    with pytest.raises(attnpass.ConfigError, match="Unknown pass 'window'"):
        attnpass.explain(sdpa)
    with pytest.raises(attnpass.ConfigError, match="Unknown registered pass or kernel 'causal_flag'"):
        attnpass.unregister("causal_flag")
