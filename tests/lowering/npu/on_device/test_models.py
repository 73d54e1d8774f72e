import copy

import pytest
import torch

from tests.harness import Compiled, assert_same
from tests.lowering.npu.on_device.runs import COMPRESSED_BYTES, Run, moved
from tests.zoo import CASES, comparable, eager_output

# The layouts and sparse modes of the kernel's calls, the host syncs, and the bytes of all its masks.
EXPECTED = {
    "qwen_image_all_ones": ({("BSND", 0)}, 1, 0),
    "qwen_image_padded": ({("TND", 0)}, 1, 0),
    "wan": ({("BSND", 0)}, 0, 0),
    "ltx": ({("BSND", 0)}, 0, 0),
    "mistral_window_sdpa": ({("BNSD", 4)}, 0, COMPRESSED_BYTES),
    "mistral_window_left_padded_sdpa": ({("TND", 4)}, 1, COMPRESSED_BYTES),
    "llama_packed_sdpa": ({("TND", 2)}, 1, COMPRESSED_BYTES),
    "llama_left_padded_eager": ({("TND", 2)}, 1, COMPRESSED_BYTES),
    "t5_padded_sdpa": ({("BSND", 0), ("TND", 0)}, 1, 0),
}


@pytest.mark.parametrize("name", EXPECTED)
@torch.no_grad()
def test_a_model_equals_cpu_eager(name):
    model, inputs = CASES[name]()
    if name == "t5_padded_sdpa":
        inputs["use_cache"] = False  # torch 2.11 cannot trace the making of its cache
    compiled, device_inputs = Compiled(copy.deepcopy(model).to("npu"), compiler=None), moved(inputs)
    run = Run.of(lambda: comparable(name, compiled(**device_inputs), device_inputs))
    assert_same(run.result, eager_output(name, model, inputs))
    assert len(compiled.graphs) == 1
    assert len(run.calls) == len(compiled.sites) >= 2
    assert (run.forms, run.syncs, run.mask_bytes) == EXPECTED[name]
    if name == "wan":
        assert ["cross_attention_fusion" in site.rewrites for site in compiled.sites] == [False, True] * 2
    if name == "ltx":
        assert [call.pse is None or call.pse.size(2) for call in run.calls] == [True, 1] * 2


def test_a_models_gradients_equal_cpu_eager():
    name = "llama_packed_sdpa"
    model, inputs = CASES[name]()
    twin = copy.deepcopy(model).to("npu")

    def gradients(function, module, inputs):
        out = comparable(name, function(**inputs), inputs)
        weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out.device)
        return torch.autograd.grad(out, list(module.parameters()), weights / out.numel() ** 0.5)

    run = Run.of(gradients, Compiled(twin), twin, moved(inputs))
    assert_same(run.result, gradients(model, model, inputs))
    assert (run.forms, run.syncs) == ({("TND", 2)}, 1)
