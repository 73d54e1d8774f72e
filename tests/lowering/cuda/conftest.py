import pytest
import torch

from tests.lowering.cuda import stand_in


@pytest.fixture(autouse=True)
def _strict_kernels():
    with stand_in.flash_on_cpu(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
