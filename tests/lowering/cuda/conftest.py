import contextlib

import pytest
import torch

from tests.lowering.cuda import stand_in


@pytest.fixture(autouse=True)
def _strict_kernels():
    stand_in.flash_calls.clear()
    stand_in.flex_calls.clear()
    with contextlib.ExitStack() as stack:
        stack.enter_context(stand_in.flash_on_cpu())
        stack.enter_context(stand_in.flex_obeying_blocks())
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        yield
