import pytest

from tests.lowering.cuda.flash.guards import guarded

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def _guarded_buffers():
    with guarded():
        yield
