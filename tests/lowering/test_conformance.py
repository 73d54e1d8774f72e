import pytest

from tests.support.conformance import Conformance

KERNELS = [("cpu", "cpu_flash"), ("cpu", "sliced_sdpa"), ("cpu", "sdpa"), ("mps", "sliced_sdpa"), ("cuda", "sdpa")]


class TestOnCpuTensors(Conformance):
    """The other targets' graphs are ordinary torch code, so they run here too."""

    @pytest.fixture(params=KERNELS, ids="-".join)
    def kernel(self, request):
        target, name = request.param
        return {"target": target, "kernels": [name]}, name
