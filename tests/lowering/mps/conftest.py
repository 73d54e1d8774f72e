import pytest

from attnpass.compat import mps as compat_mps

collect_ignore_glob = [] if compat_mps.has_flex_lowering() else ["test_*.py"]


@pytest.fixture
def shaders():
    """The sources of the shaders that the test builds."""
    from tests.lowering.mps.metal import mps_lowering

    with mps_lowering() as sources:
        yield sources
