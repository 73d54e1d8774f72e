"""The order of the pipeline's steps, and that a preview names the kernel that would run."""

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnpass
from attnpass import config
from attnpass.passes import PASSES, GraphPass
from attnpass.passes.outcome import Outcome
from tests.harness import Compiled, assert_same, positions, qkv
from tests.support.extensions import _unregistered  # noqa: F401


def test_sites_are_found_again_after_a_graph_pass_and_it_is_dumped(monkeypatch, tmp_path):
    def swap(sites, builder):
        (comparison,) = builder.graph.find_nodes(op="call_function", target=torch.le)
        comparison.target = torch.ge
        return Outcome([site.place.anchor for site in sites], notes=["Swapped."])

    def attend(q, k, v):
        return sdpa(q, k, v, torch.le(*positions(q, k)))

    monkeypatch.setitem(PASSES, "swap", GraphPass("swap", "Turns the mask round.", False, swap))
    monkeypatch.setattr(config, "BUILT_IN", tuple(PASSES))
    compiled, inputs = Compiled(attend, passes=["default", "swap"], dump_dir=tmp_path), qkv()
    assert_same(compiled(*inputs), sdpa(*inputs, is_causal=True))
    assert (compiled.site.mask, compiled.site.rewrites) == ("causal", ["swap", "causal_flag"])
    assert compiled.report.notes == ["Swapped."]
    assert list((tmp_path / "graph_000").glob("*_swap.py"))


def test_a_preview_does_not_name_a_kernel_that_would_decline():
    @attnpass.register_kernel
    def frozen(query, key, value, scale, bias):
        return sdpa(query, key, value, bias, scale=scale).detach()

    def attend(q, k, v, slopes):
        i, j = positions(q, k)
        return (q @ k.mT + slopes * (i - j)).softmax(-1) @ v

    slopes = torch.rand(4, 1, 1, requires_grad=True)
    (site,) = attnpass.explain(attend, target="cuda", kernels=["frozen", "sdpa"])(*qkv(), slopes).sites
    assert site.kernel not in ("frozen", "sdpa")
    assert "needs a gradient for bias" in site.declined[0]
    assert "Only the bias" in site.declined[1]


def test_an_sdpa_call_that_cannot_be_improved_stays():
    def attend(q, k, v, mask):
        return sdpa(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), mask)

    inputs = *qkv(kv_heads=2), torch.rand(70, 70) < 0.5
    compiled = Compiled(attend, target="cuda", kernels=["sdpa"])
    assert_same(compiled(*inputs), attend(*inputs))
    assert (compiled.site.kernel, compiled.site.rewrites, compiled.count("repeat_interleave")) == ("sdpa", [], 2)
