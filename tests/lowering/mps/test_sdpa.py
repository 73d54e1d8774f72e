"""Attention that is not written with flex_attention, under the mps target."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

import attnpass
from attnpass.compat import mps as compat_mps
from attnpass.lowering.sliced import attend as sliced
from tests.harness import assert_same, check, padding
from tests.lowering.mps.attention import LENGTH, operands, tensor

sdpa = F.scaled_dot_product_attention


def positions(q):
    index = torch.arange(q.size(2), device=q.device)
    return index[:, None], index


def causal(q, k, v):
    rows, keys = positions(q)
    return sdpa(q, k, v, keys <= rows)


def sdpa_calls(compiled, *inputs):
    """(keys, whether there was a mask) for each call that the sliced kernel makes."""
    with mock.patch.object(sliced, "F", wraps=F) as spy:
        compiled(*inputs)
    return [
        (call.args[1].size(2), call.args[3] is not None) for call in spy.scaled_dot_product_attention.call_args_list
    ]


@pytest.mark.parametrize("additive", [False, True])
def test_keys_are_trimmed_and_a_full_mask_is_dropped_by_value(additive):
    def mask_for(*lengths):
        keep = tensor(padding(*lengths, total=LENGTH))[:, None, None]
        return torch.where(keep, 0.0, -torch.inf) if additive else keep

    inputs = operands()
    compiled = check(lambda *args: sdpa(*args), *inputs, mask_for(20, 45), target="mps", expect="sliced_sdpa")
    assert (compiled.site.kernel, compiled.site.rewrites) == ("sliced_sdpa", ["drop_full_mask", "trim_keys"])
    assert sdpa_calls(compiled, *inputs, mask_for(20, 45)) == [(20, False), (45, False)]
    assert sdpa_calls(compiled, *inputs, mask_for(LENGTH, LENGTH)) == [(LENGTH, False)]
    assert_same(compiled(*inputs, mask_for(0, 7)), sdpa(*inputs, mask_for(0, 7)))
    assert len(compiled.graphs) == 1


def test_proven_full_mask_and_repeated_heads_need_no_sync():
    def attend(q, k, v):
        k, v = (x.repeat_interleave(2, dim=1) for x in (k, v))
        return sdpa(q, k, v, torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=q.device))

    site = check(attend, *operands(heads=4, kv_heads=2, requires_grad=True), target="mps", expect="sdpa").site
    assert (site.kernel, site.rewrites) == ("sdpa", ["drop_full_mask", "undo_repeat_kv"])


def test_window_stays_one_sdpa_call():
    def attend(q, k, v):
        rows, keys = positions(q)
        return sdpa(q, k, v, (rows - keys).abs() < 9)

    site = check(attend, *operands(), target="mps", expect="sdpa").site
    assert site.kernel == "sdpa"
    assert "not a flex_attention call" in site.declined[0]


def test_bias_per_head_is_not_worth_a_sync():
    bias = tensor(torch.randn(1, 2, LENGTH, LENGTH))
    check(lambda *args: sdpa(*args), *operands(), bias, target="mps", expect="sdpa")


@pytest.mark.parametrize(
    ("version", "dtype", "flagged"),
    [("2.12.1", torch.float16, False), ("2.12.1", torch.float32, True), ("2.13.0", torch.bfloat16, True)],
)
def test_causal_flag_in_half_precision_needs_torch_2_13(version, dtype, flagged):
    with mock.patch.object(compat_mps, "_TORCH", torch.torch_version.TorchVersion(version)):
        compiled = check(causal, *operands(dtype=dtype), target="mps", expect="sdpa")
    assert any(node.kwargs.get("is_causal") for node in compiled.nodes()) == flagged
    assert ("causal_flag" in compiled.site.rewrites) == flagged


def test_explain_previews_from_any_machine():
    (site,) = attnpass.explain(causal, target="mps")(*operands()).sites
    assert (site.kernel, site.rewrites) == ("sdpa", ["causal_flag"])


@pytest.mark.parametrize("kernel", ["sdpa", "sliced_sdpa"])
def test_before_torch_2_12_an_unmasked_call_gets_no_permuted_operands(kernel, monkeypatch):
    def attend(q, k, v):
        heads = (x.transpose(1, 2) for x in (q, k, v))
        return sdpa(*heads, torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=q.device))

    class MisreadingSdpa(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.extend([all(x.is_contiguous() for x in args[:3])] if function is sdpa else [])
            return function(*args, **kwargs or {})

    monkeypatch.setattr(compat_mps, "sdpa_misreads_permuted_operands", lambda: True)
    calls, inputs = [], [x.transpose(1, 2).contiguous() for x in operands()]
    compiled = check(attend, *inputs, target="mps", kernels=[kernel], expect=kernel, compiler="eager")
    if kernel == "sdpa":
        with MisreadingSdpa():
            compiled.graphs[0](*inputs)
    else:
        with mock.patch.object(sliced, "F", wraps=F) as spy:
            compiled(*inputs)
        calls = [
            all(x.is_contiguous() for x in call.args[:3]) for call in spy.scaled_dot_product_attention.call_args_list
        ]
    assert calls and all(calls)


def test_a_float_that_changes_makes_no_float64_tensor():
    def attend(q, k, v, live, slope):
        return sdpa(q, k, v, torch.where(live[:, None, None], slope, 0.0) * torch.arange(LENGTH, device=q.device))

    check(
        attend,
        *operands(),
        tensor(padding(20, 45, total=LENGTH)),
        0.01,
        target="mps",
        expect="sliced_sdpa",
        dynamic=True,
    )


@pytest.mark.parametrize(("fast_math", "kernel"), [("0", "flex"), ("1", "sliced_sdpa")])
def test_fast_math_keeps_a_test_for_nan_out_of_the_shader(fast_math, kernel, monkeypatch):
    monkeypatch.setenv("PYTORCH_MPS_FAST_MATH", fast_math)
    marks = tensor(torch.randn(LENGTH))

    def attend(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: torch.where(marks[j].isnan(), -torch.inf, score))

    assert attnpass.explain(attend, target="mps")(*operands()).sites[0].kernel == kernel
