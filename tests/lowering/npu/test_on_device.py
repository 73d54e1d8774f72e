import os
import subprocess
import sys
from pathlib import Path


def test_on_the_stand_in_device():
    """To run some of them yourself: ATTNPASS_TEST_NPU=1 pytest tests/lowering/npu/on_device -k ..."""
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/lowering/npu/on_device"],
        cwd=Path(__file__).parents[3],
        env={**os.environ, "ATTNPASS_TEST_NPU": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
