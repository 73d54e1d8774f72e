"""Real architectures on each CUDA kernel."""

import copy

import pytest
import torch

import attnpass
from tests.lowering.cuda.runs import DEVICE, OnCuda, moved
from tests.zoo import CASES, main_output

QUICK = [("bert_padded_eager", "sdpa")]
ON_OURS = "gemma2_softcap_eager llama_packed_sdpa llama_left_padded_eager t5_padded_eager bloom_alibi_eager nanogpt"
MORE = [*((name, "gpu_flash") for name in ON_OURS.split()), ("llama_left_padded_eager", "sdpa")]
WITHOUT_GPU = [] if DEVICE == "cuda" else [pytest.mark.slow]


@pytest.mark.parametrize(("name", "kernel"), [*QUICK, *(pytest.param(*x, marks=WITHOUT_GPU) for x in MORE)])
def test_in_16_bits_our_error_is_at_most_twice_eagers(name, kernel):
    model, inputs = CASES[name]()
    # Triton's interpreter has no bfloat16.
    half = torch.float16 if (kernel, DEVICE) == ("gpu_flash", "cpu") else torch.bfloat16
    halved = copy.deepcopy(model).to(DEVICE, half)
    compiled = OnCuda(halved, kernel, fullgraph=False)
    given = {key: x.to(half) if torch.is_tensor(x) and x.is_floating_point() else x for key, x in inputs.items()}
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
