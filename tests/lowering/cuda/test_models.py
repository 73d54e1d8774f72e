"""Real architectures on each CUDA kernel."""

import copy

import pytest
import torch

import attnpass
from tests.lowering.cuda.runs import DEVICE, OnCuda, moved
from tests.zoo import CASES, main_output

QUICK = [("gemma2_softcap_eager", "flex"), ("llama_packed_sdpa", "varlen")]
MORE = [
    *((name, "flex") for name in ("llama_left_padded_eager", "t5_padded_eager", "bloom_alibi_eager", "nanogpt")),
    *((name, "varlen") for name in ("bert_padded_sdpa", "llama_right_padded_eager")),
    *((name, "sdpa") for name in ("bert_padded_eager", "llama_left_padded_eager")),
]
WITHOUT_GPU = [] if DEVICE == "cuda" else [pytest.mark.slow]


@pytest.mark.parametrize(("name", "kernel"), [*QUICK, *(pytest.param(*x, marks=WITHOUT_GPU) for x in MORE)])
def test_in_bfloat16_our_error_is_at_most_twice_eagers(name, kernel):
    model, inputs = CASES[name]()
    halved = copy.deepcopy(model).to(DEVICE, torch.bfloat16)
    compiled = OnCuda(halved, kernel, fullgraph=False)
    given = {key: x.bfloat16() if torch.is_tensor(x) and x.is_floating_point() else x for key, x in inputs.items()}
    with torch.no_grad():
        exact = main_output(model(**inputs))
        ours, eagers = (main_output(f(**moved(given))).cpu() for f in (compiled, halved))
    assert {site.kernel for site in compiled.sites} == {kernel}
    assert (ours - exact).norm() <= 2 * (eagers - exact).norm()


@pytest.mark.parametrize("name", [pytest.param("t5_padded_eager", marks=WITHOUT_GPU)])
@torch.no_grad()
def test_sdpa_declines_a_learned_bias_in_bfloat16(name):
    model, inputs = CASES[name]()
    report = attnpass.explain(model.bfloat16(), target="cuda", kernels=["sdpa"])(**inputs)
    assert report.sites[0].kernel == "gpu_flash"
    assert any(reason.startswith("sdpa:") and "rounds away" in reason for reason in report.sites[0].declined)
