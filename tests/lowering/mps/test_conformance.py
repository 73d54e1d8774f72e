import pytest

from tests.support.conformance import CoreConformance


class TestFlexCalls(CoreConformance):
    """The calls that the kernels leave in the graph, run by eager. test_flex.py runs this mask in the shader."""

    case = "qwen_image21_flex"
    fullgraph = False  # the model builds its mask from values

    @pytest.fixture(params=["flex", "unfused"])
    def kernel(self, request):
        return {"target": "mps", "kernels": [request.param]}, request.param
