import os

import pytest
import torch

if "PYTEST_XDIST_WORKER" in os.environ:
    # Idle threads that spin would take the other workers' cores.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
