import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before Dynamo imports Triton
if "PYTEST_XDIST_WORKER" in os.environ:
    # Idle threads that spin would take the other workers' cores.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.set_num_threads(1)


def pytest_configure(config):
    # In pyproject.toml this would import attnpass, and with it Triton, too early.
    config.addinivalue_line("filterwarnings", "error::attnpass.AttnpassWarning")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
