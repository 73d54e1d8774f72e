import pytest

from tests.lowering.cuda.runs import DEVICE, ON_GPU

pytest.importorskip("diffusers")
from tests.support import conformance


@pytest.mark.slow
class TestCuda(conformance.Conformance):
    device, compiler = DEVICE, None if ON_GPU else "eager"

    @pytest.fixture
    def kernel(self):
        return {"target": "cuda", "kernels": ["gpu_flash"]}, "gpu_flash"
