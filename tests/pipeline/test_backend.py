"""The backend as torch.compile's users meet it."""

import json
import os
import subprocess
import sys
import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnpass
from attnpass import pipeline
from attnpass.lowering import planned
from attnpass.passes import PASSES
from tests.harness import Compiled, assert_same, padding, positions, qkv


def windowed(q, k, v):
    i, j = positions(q, k)
    return sdpa(q, k, v, ~(j > i) & (i - j < 8))


class Layer(nn.Module):
    def forward(self, x):
        return windowed(x, x, x)


def test_a_second_process_finds_the_backend_hits_both_caches_and_reports_the_same(tmp_path):
    script = """
import sys, torch
from torch._dynamo.utils import counters
x = torch.randn(1, 2, 70, 8)
attend = lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
for options in ({"dump_dir": sys.argv[1]}, None):
    torch.compiler.reset()
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(torch.compile(attend, backend="attnpass", options=options)(x), attend(x))
    assert "attnpass::attend" in {event.name for event in profile.events()}
    print(counters["inductor"]["fxgraph_cache_hit"], counters["aot_autograd"]["autograd_cache_hit"])
"""
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-c", script, tmp_path / "dumps"]
    # A run without dumps hits what a run with them has cached.
    hits = [subprocess.check_output(command, env=environment, text=True) for _ in range(2)]
    assert hits == ["0 0\n1 1\n", "1 1\n2 2\n"]
    cold, warm = (
        {file.name: file.read_text().replace(folder.name, "") for file in folder.iterdir()}
        for folder in (tmp_path / "dumps").iterdir()
    )
    assert cold == warm
    assert json.loads(warm["report.json"])["sites"][0]["skipped"] == 1 / 4


@pytest.mark.parametrize(
    ("arguments", "setting"),
    [
        ({"mode": "max-autotune-no-cudagraphs"}, "max_autotune"),
        ({"options": {"max-autotune": True, "strict": True}}, "max_autotune"),
        ({"mode": "reduce-overhead"}, "triton.cudagraphs"),
    ],
)
def test_modes_and_inductor_options_reach_inductor(arguments, setting, monkeypatch):
    seen = {}

    def compile_fx(graph, inputs, config_patches, **_):
        seen.update(config_patches)
        return graph.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    torch.compile(windowed, backend="attnpass", **arguments)(*qkv())
    assert seen[setting] is True


def test_a_users_own_inductor_hook_still_runs():
    graphs = []
    inputs = qkv()
    assert_same(
        Compiled(windowed, compiler="inductor", joint_custom_pre_pass=graphs.append)(*inputs), windowed(*inputs)
    )
    assert graphs


def test_explain_reports_sites_in_order():
    def model(x, pad):
        x = layers(x)
        torch._dynamo.graph_break()
        return sdpa(x.double(), x.double(), x.double(), pad[:, None, None])

    layers = nn.Sequential(Layer(), Layer())
    report = attnpass.explain(model)(qkv()[0], pad=padding(70, 9))
    assert [site.source.module for site in report.sites] == ["layers.0", "layers.1", ""]
    assert report.sites[0].source == f"layers.0 ({__file__}:{windowed.__code__.co_firstlineno + 2})"
    assert [(site.mask, site.rewrites, site.kernel) for site in report.sites[1:]] == [
        ("causal, window 8", ["logical_not"], "cpu_flash"),
        ("key padding", ["drop_full_mask"], "sliced_sdpa"),
    ]
    assert report.graphs == 2


def test_explain_can_be_repeated_past_the_recompile_limit():
    with torch._dynamo.config.patch(recompile_limit=2):
        assert [len(attnpass.explain(windowed)(*qkv()).sites) for _ in range(4)] == [1] * 4


def test_explain_previews_another_device():
    (site,) = attnpass.explain(windowed, target="cuda", kernels=["cpu_flash"])(*qkv()).sites
    assert site.kernel == "gpu_flash"
    assert site.declined[0] == "cpu_flash: The cuda target has no such kernel."


def broken(*_):
    raise ZeroDivisionError("on purpose")


@pytest.fixture(params=["pass", "kernel"])
def _broken_step(request, monkeypatch):
    monkeypatch.setattr(pipeline, "_warned_of", set())
    if request.param == "pass":
        monkeypatch.setitem(PASSES, "causal_flag", replace(PASSES["causal_flag"], rewrite=broken))
    else:
        monkeypatch.setattr(planned, "flags", broken)  # after the kernel has added nodes


@pytest.mark.usefixtures("_broken_step")
def test_a_failure_leaves_the_graph_as_it_was_and_warns_once(tmp_path):
    model, x = nn.Sequential(Layer(), Layer()), qkv()[0]
    compiled = Compiled(model, strict=False, dump_dir=tmp_path, passes=["causal_flag"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same(compiled(x), model(x))
    assert [warning.category for warning in caught].count(attnpass.AttnpassWarning) == 1
    assert [(site.kernel, "on purpose" in site.declined[-1]) for site in compiled.sites] == [(None, True)] * 2
    before, after = ((tmp_path / "graph_000" / name).read_text().splitlines() for name in ("0_before.py", "1_after.py"))
    assert before[1:] == after[1:]


@pytest.mark.usefixtures("_broken_step")
def test_strict_raises_a_failure():
    with pytest.raises(BackendCompilerFailed, match="on purpose"):
        Compiled(windowed)(*qkv())


def test_strict_raises_when_a_site_gets_no_kernel():
    with pytest.raises(BackendCompilerFailed, match=r"NoKernelError.*test_backend.py.*not over the keys"):
        Compiled(lambda q, k, v: (q @ k.mT).softmax(-2) @ v)(*qkv())
