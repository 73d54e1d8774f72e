import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnpass
from attnpass.entry import compare
from tests.passes.test_tokens import built, transformers

HOW = {"backend": "attnpass", "options": {"compiler": "eager", "kernels": ["sdpa"]}}
X = torch.randn(1, 2, 32, 16)


class Block(torch.nn.Module):
    def forward(self, x):
        return sdpa(x, x, x, is_causal=True) * 2


def compiled_models():
    in_place, blocks, forward = Block(), torch.nn.Sequential(Block(), Block()), Block()
    for module in (in_place, *blocks):
        module.compile(**HOW)
    forward.forward = torch.compile(forward.forward, **HOW)
    return [in_place, blocks, forward, torch.compile(Block(), **HOW), torch.compile(lambda x: sdpa(x, x, x), **HOW)]


@pytest.mark.parametrize("which", range(5))
def test_a_compiled_model_is_explained_with_its_own_options(which):
    model = compiled_models()[which]
    model(X)
    assert {site.kernel for site in attnpass.explain(model)(X).sites} == {"sdpa"}
    for _ in range(10):
        assert {site.kernel for site in attnpass.explain(model, kernels=[])(X).sites} == {"cpu_flash"}
    graphs = counters["stats"]["unique_graphs"]
    model(X)
    assert counters["stats"]["unique_graphs"] == graphs
    model(X.double())  # the looks have not used up its recompilations
    assert counters["stats"]["unique_graphs"] == graphs + 1


def test_a_model_that_inductor_compiled_is_explained():
    assert attnpass.explain(torch.compile(Block()))(X).sites[0].kernel == "cpu_flash"


@pytest.mark.parametrize("is_compiled", [False, True])
def test_generate_is_explained_in_a_few_graphs(is_compiled):
    model = built("llama", kind=transformers.AutoModelForCausalLM)
    if is_compiled:
        model.compile(backend="attnpass")
    report = attnpass.explain(model.generate)(torch.ones(1, 9, dtype=torch.int64), max_new_tokens=12, min_new_tokens=12)
    assert {site.kernel for site in report.sites} == {"cpu_flash"}
    assert len(report.sites) <= 8


def test_what_is_no_callable_is_refused():
    for door in (attnpass.explain, attnpass.compare):
        with pytest.raises(attnpass.ConfigError, match="not str"):
            door("model")


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm2d(2)

    def forward(self, x):
        x = self.norm(x.mul_(2))
        return sdpa(x, x, x, is_causal=True)

    def twice(self, x):
        return self(self(x))


@pytest.mark.parametrize("method", ["__call__", "twice"])
@torch.no_grad()
def test_compare_prints_a_table_and_leaves_all_as_it_was(method, capsys, monkeypatch):
    monkeypatch.setattr(compare, "_SECONDS", 0)
    model, x = Stateful(), X.clone()
    before, random = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    result = attnpass.compare(model if method == "__call__" else model.twice, compiler="eager")(x)
    assert capsys.readouterr().out.strip() == str(result).strip()
    assert all(word in str(result) for word in ("eager", "Inductor", "attnpass", "compile s", "1 of 1 sites"))
    assert max(result.attnpass.difference, result.inductor.difference) < 1e-4
    assert 0 < result.attention_share <= 1
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), (before, X, random), rtol=0, atol=0)
    assert model._compiled_call_impl is None


def test_compare_shows_a_difference(monkeypatch):
    monkeypatch.setattr(compare, "_SECONDS", 0)
    real = torch.arange(32) < 9
    model = torch.compile(lambda x, real: sdpa(x, x, x, real[None]), backend="attnpass")
    assert attnpass.compare(model, compiler="eager", passes=["skip_padded_queries"])(X, real).attnpass.difference > 0.1
