import pytest
import torch

from attnpass.lowering.cuda import limits
from tests.lowering.cuda.runs import DEVICE, ON_GPU

pytest.importorskip("diffusers")
from tests.support import conformance


@pytest.mark.slow
class TestCuda(conformance.Conformance):
    device, compiler = DEVICE, None if ON_GPU else "eager"

    @pytest.fixture(params=["gpu_flash", "flex", "varlen"])
    def kernel(self, request, monkeypatch):
        if request.param == "varlen" and ON_GPU:
            pytest.skip("The suite runs in float32, which only the reference of the flash kernel takes.")
        monkeypatch.setattr(limits, "FLASH_DTYPES", (*limits.FLASH_DTYPES, torch.float32))
        return {"target": "cuda", "kernels": [request.param]}, request.param
