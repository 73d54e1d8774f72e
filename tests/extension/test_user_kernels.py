import functools
import math
import re
import warnings

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import attnpass
from tests.harness import Compiled, assert_same, check, padding, positions, qkv, with_gradients
from tests.support.extensions import _unregistered  # noqa: F401


def masked(q, k, v, scale, mask):
    """Adds its mask, so it leaks a NaN in a hidden key, and it gives NaN on an empty row."""
    scores = q @ k.mT * scale
    return (scores if mask is None else scores + torch.where(mask, 0, -math.inf)).softmax(-1) @ v


def biased(q, k, v, scale, bias):
    return (q @ k.mT * scale + (0 if bias is None else bias)).softmax(-1) @ v


def flagged(q, k, v, scale, causal, groups):
    assert k.size(1) * groups == q.size(1)
    return sdpa(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)


def complete(q, k, v, scale, mask, softcap, sinks):
    scores = (softcap * (q @ k.mT * scale / softcap).tanh()).masked_fill(~mask, -math.inf)
    return torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], -1).softmax(-1)[..., :-1] @ v


def visible(q, k, pad):
    """Left padding under a causal mask, which leaves rows without a key."""
    return torch.ge(*positions(q, k)) & ~pad[:, None, None]


def filled(q, k, pad, fill):
    return torch.where(visible(q, k, pad), 0.0, fill)


def capped_with_sinks(q, k, v, pad):
    scores = 2 * (q @ k.mT / 2).tanh() + filled(q, k, pad, torch.finfo().min)
    return torch.cat([scores, q[..., :1]], -1).softmax(-1)[..., :-1] @ v


SITES = {
    "boolean": lambda q, k, v, pad: sdpa(q, k, v, visible(q, k, pad), scale=0.3),
    "lowest": lambda q, k, v, pad: sdpa(q, k, v, filled(q, k, pad, torch.finfo().min)),
    "lowest_by_hand": lambda q, k, v, pad: (q @ k.mT + filled(q, k, pad, torch.finfo().min)).softmax(-1) @ v,
    "overwritten": lambda q, k, v, pad: (q @ k.mT).masked_fill(~visible(q, k, pad), -1e9).softmax(-1) @ v,
    "gently_overwritten": lambda q, k, v, pad: (q @ k.mT).masked_fill(~visible(q, k, pad), -5).softmax(-1) @ v,
    "moderate": lambda q, k, v, pad: (q @ k.mT + filled(q, k, pad, -2000.0)).softmax(-1) @ v,
    "bias": lambda q, k, v, pad: sdpa(q, k, v, filled(q, k, pad, -math.inf) + q[..., :1] * k[..., :1].mT),
    "causal_groups": lambda q, k, v, pad: sdpa(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True),
    "softcap": lambda q, k, v, pad: (q @ k.mT).tanh().softmax(-1) @ v,
    "sinks": lambda q, k, v, pad: torch.cat([q @ k.mT, q[..., :1]], -1).softmax(-1)[..., :-1] @ v,
    "capped_with_sinks": capped_with_sinks,
    "dropout": lambda q, k, v, pad: sdpa(q, k, v, dropout_p=0.5),
    "statistics": lambda q, k, v, pad: flex_attention(q, k, v, return_lse=True),
}


def inputs(length=12, **options):
    return *qkv(length, **options), padding(0, 5, total=length)


def compiled_with(kernel, function, **options):
    attnpass.register_kernel(kernel, name="mine")
    return Compiled(function, kernels=["mine"], **options)


@pytest.mark.parametrize(
    ("kernel", "site"),
    [
        *[(masked, site) for site in ("boolean", "lowest", "lowest_by_hand", "overwritten", "causal_groups")],
        *[(biased, site) for site in ("boolean", "moderate", "bias")],
        (flagged, "causal_groups"),
        (complete, "capped_with_sinks"),
    ],
)
def test_outputs_and_gradients_are_eagers(kernel, site):
    attnpass.register_kernel(kernel)
    arguments = inputs(requires_grad=True, dtype=torch.float64 if site == "moderate" else None)
    check(SITES[site], *arguments, kernels=[kernel.__name__], compiler="eager", expect=kernel.__name__)


def test_an_overwritten_nan_key_stays_hidden_and_an_empty_row_stays_nan():
    def attend(q, k, v, pad):
        return (q @ k.mT).masked_fill(~visible(q, k, pad), -math.inf).softmax(-1) @ v

    q, k, v, pad = inputs()
    k[:, :, 8] = math.nan
    compiled = compiled_with(masked, attend, compiler="eager")
    assert_same(compiled(q, k, v, pad), attend(q, k, v, pad))
    assert compiled.site.kernel == "mine"


@pytest.mark.parametrize(
    ("kernel", "site", "reason"),
    [
        (masked, "softcap", "needs `softcap`"),
        (masked, "sinks", "needs `sinks`"),
        (masked, "dropout", "needs `dropout`"),
        (masked, "statistics", "log-sum-exp"),
        (masked, "bias", "needs `bias`"),
        (masked, "moderate", "needs `bias` for its fill of -2000"),
        (biased, "gently_overwritten", "overwritten with -5"),
        (flagged, "boolean", "needs `mask`"),
        (lambda q, k, v, scale, **more: q, "boolean", "needs `mask`"),
    ],
)
def test_what_the_signature_cannot_say_is_declined(kernel, site, reason):
    compiled = compiled_with(kernel, SITES[site], compiler="eager")
    compiled(*inputs())
    assert compiled.site.kernel == "cpu_flash"
    assert reason in compiled.site.declined[0]


def test_a_kernel_runs_only_when_listed_as_in_a_config_file(tmp_path):
    attnpass.register_kernel(masked)
    (tmp_path / "settings.toml").write_text('kernels = ["masked"]')
    assert attnpass.explain(SITES["boolean"], config=tmp_path / "settings.toml")(*inputs()).sites[0].kernel == "masked"
    assert attnpass.explain(SITES["softcap"], target="npu")(*inputs()).sites[0].kernel is None


def test_the_check_sees_dynamic_sizes_and_its_branch_is_guarded():
    def short_only(attention):
        assert (attention.device, attention.dtype, attention.mask) == ("cpu", torch.float32, "causal, key padding")
        if attention.keys > 20:
            raise attnpass.Declined("Too long.")

    attnpass.register_kernel(check=short_only)(masked)
    compiled = Compiled(SITES["boolean"], kernels=["masked"], dynamic=True, compiler="eager")
    for arguments in map(inputs, (12, 13, 30)):
        assert_same(compiled(*arguments), SITES["boolean"](*arguments))
    assert [(x.kernel, x.declined) for x in compiled.sites] == [("masked", []), ("cpu_flash", ["masked: Too long."])]


@pytest.mark.parametrize(
    ("kernel", "compiler"),
    [(masked, "aot_eager"), (flagged, "inductor"), pytest.param(masked, "inductor", marks=pytest.mark.slow)],
)
def test_gradients_dynamic_lengths_and_a_view_that_relies_on_eagers_strides(kernel, compiler):
    def attend(q, k, v):
        out = sdpa(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True, scale=0.3)
        return out.transpose(1, 2).view(*q.shape[:2], -1)

    compiled = compiled_with(kernel, attend, compiler=compiler)
    for length in (9, 11):
        arguments = [torch.randn(2, length, 4, 16, requires_grad=True) for _ in range(3)]
        want = with_gradients(attend, *arguments)
        for x in arguments:
            torch._dynamo.mark_dynamic(x, 1)
        out = compiled(*arguments)
        weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
        assert_same((out, torch.autograd.grad(out, arguments, weights)), want)
    assert compiled.site.kernel == "mine"


def test_a_custom_backward_is_kept():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    compiled = compiled_with(lambda q, k, v, scale: Doubled.apply(sdpa(q, k, v, scale=scale)), lambda *x: sdpa(*x))
    arguments = qkv(9, requires_grad=True)
    assert_same(with_gradients(compiled, *arguments)[1], [2 * x for x in with_gradients(sdpa, *arguments)[1]])


def test_a_kernel_without_gradients_is_declined_for_training():
    compiled = compiled_with(lambda q, k, v, scale: sdpa(q, k.detach(), v, scale=scale), lambda *x: sdpa(*x))
    compiled(*qkv(9, requires_grad=True))
    assert compiled.site.declined == ["mine: The site needs a gradient for key, and the function gives none."]


@torch.library.custom_op("attnpass_tests::trimmed", mutates_args=())
def trimmed(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    used = mask.flatten(0, 2).any(0)
    return sdpa(q, k[:, :, used], v[:, :, used], mask[..., used], scale=scale).contiguous()


trimmed.register_fake(lambda q, *rest: q.new_empty(q.shape))


def test_a_custom_op_may_read_values_and_its_missing_backward_is_found_in_time():
    compiled = compiled_with(lambda q, k, v, scale, mask: trimmed(q, k, v, mask, scale), SITES["boolean"], strict=False)
    arguments, training = inputs(), inputs(requires_grad=True)
    with torch.inference_mode():
        assert_same(compiled(*arguments), SITES["boolean"](*arguments))
    with pytest.warns(attnpass.AttnpassWarning, match="autograd"):
        assert_same(with_gradients(compiled, *training), with_gradients(SITES["boolean"], *training))
    assert [site.kernel for site in compiled.sites] == ["mine", None]


def test_dropout_reaches_a_function_that_names_it():
    def dropping(q, k, v, scale, dropout):
        return sdpa(q, k, v, dropout_p=dropout, scale=scale)

    compiled, arguments = compiled_with(dropping, SITES["dropout"], compiler="eager"), inputs()
    results = []
    for attend in (compiled, SITES["dropout"]):
        torch.manual_seed(1)
        results.append(attend(*arguments))
    assert_same(*results)
    assert compiled.site.kernel == "mine"


def test_autocast_stays_outside_the_function():
    def in_float32(q, k, v, scale):
        scores = q.float() @ k.float().mT
        assert (q.dtype, scores.dtype) == (torch.bfloat16, torch.float32)
        return (scores * scale).softmax(-1) @ v.float()

    compiled, arguments = compiled_with(in_float32, lambda *x: sdpa(*x)), qkv(9)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(compiled(*arguments), sdpa(*arguments))


CELL = """
FACTOR = 1
def helper(x): return x
@attnpass.register_kernel
def mine(q, k, v, scale):
    global calls
    calls += 1
    return helper(sdpa(q, k, v, scale=scale)) * FACTOR
"""


def test_edits_in_a_notebook_take_effect():
    notebook, arguments = {"attnpass": attnpass, "sdpa": sdpa, "calls": 0, "__name__": "__main__"}, qkv(9)
    exec(CELL, notebook)
    compiled = Compiled(lambda *x: sdpa(*x), kernels=["mine"], compiler="eager")
    steps = [
        ("", 1, 1),
        ("FACTOR = 2", 2, 2),
        ("FACTOR = 2", 2, 2),
        ("def helper(x): return -x", -2, 3),
        ("helper.__code__ = (lambda x: 3 * x).__code__", 6, 4),
        (CELL.replace("* FACTOR", "* 5"), 5, 5),
    ]
    for edit, factor, graphs in steps:
        exec(edit, notebook)
        assert_same(compiled(*arguments), factor * sdpa(*arguments))
        assert len(compiled.graphs) == graphs
    attnpass.unregister("mine")
    with pytest.raises(BackendCompilerFailed, match="Unknown kernel 'mine'"):
        compiled(*arguments)


@pytest.mark.parametrize("nested", [False, True])
def test_the_caches_on_disk_do_not_outlive_an_edit(nested):
    def attend(*x):
        return checkpoint(lambda *x: sdpa(*x), *x, use_reentrant=False) if nested else sdpa(*x)

    def scaled(q, k, v, scale, factor):
        return sdpa(q, k, v, scale=scale * factor)

    arguments = qkv(9, requires_grad=True)
    for factor in (1, 2):
        torch.compiler.reset()
        compiled = compiled_with(functools.partial(scaled, factor=factor), attend, compiler="inductor")
        assert_same(compiled(*arguments), sdpa(*arguments, scale=factor / 4))


WEIGHT = torch.ones(16)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda q, k, v, scale: 1 / 0, "ZeroDivisionError"),
        (lambda q, k, v, scale: sdpa(q, k, v).transpose(1, 2), r"of shape \(2, 4, 9, 16\).*returned \(2, 9, 4, 16\)"),
        (lambda q, k, v, scale: sdpa(q.mul_(scale), k, v, scale=1), "writes to query"),
        (lambda q, k, v, scale: sdpa(q, k, v) if q.sum().item() > 0 else v, "data.?dependent"),
        (lambda q, k, v, scale: sdpa(q, k, v) * WEIGHT, "Fake"),
    ],
)
def test_a_failure_leaves_the_graph_as_it_was_and_warns_once(kernel, message):
    def attend(q, k, v):
        return sdpa(sdpa(q, k, v), k, v)

    compiled, arguments = compiled_with(kernel, attend, strict=False), qkv(9)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.equal(compiled(*arguments), attend(*arguments))
    (warning,) = [x for x in caught if x.category is attnpass.AttnpassWarning]
    assert re.search(f"the kernel mine failed.*{message}", str(warning.message), re.I | re.S)
    assert [node.target for node in compiled.nodes() if node.op.startswith("call")] == [sdpa, sdpa]


def test_strict_raises_a_failure_such_as_a_check_that_returns_false():
    attnpass.register_kernel(masked, check=lambda attention: False)
    with pytest.raises(BackendCompilerFailed, match=r"A check raises attnpass\.Declined"):
        Compiled(SITES["boolean"], kernels=["masked"])(*inputs())


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (biased, {"name": "masked"}, "taken by tests.extension.test_user_kernels.masked"),
        (biased, {"name": "sdpa"}, "one of attnpass's own"),
        (biased, {"name": "causal_flag"}, "one of attnpass's own"),
        (biased, {"name": "default"}, "one of attnpass's own"),
        (biased, {"name": "my kernel"}, "letters, digits and underscores"),
        (biased, {"check": lambda: None}, "function of one argument"),
        (lambda q, k, v, scale: q, {}, "not '<lambda>'"),
        (lambda q, k, v: q, {"name": "mine"}, "parameter named scale"),
        (lambda q, k, v, scale, attn_mask: q, {"name": "mine"}, "any of scale, mask.*attn_mask"),
        (lambda q, k, v, scale, attn_mask=None: q, {"name": "mine", "check": 3}, "function of one argument"),
        ("mine", {}, "takes a function"),
    ],
)
def test_a_bad_registration_is_an_error(function, options, message):
    attnpass.register_kernel(masked)
    with pytest.raises(attnpass.ConfigError, match=message):
        attnpass.register_kernel(function, **options)


def test_a_callable_that_hides_its_parameters_is_told_so():
    class Layer(torch.nn.Module):
        def forward(self, query, key, value, scale):
            return value

    with pytest.raises(attnpass.ConfigError, match="hides its parameters"):
        attnpass.register_kernel(Layer(), name="layer")
    with pytest.raises(attnpass.ConfigError, match="You have registered: none"):
        attnpass.unregister("layer")
