import json
import os

import pytest
import torch

from tests.lowering.npu.stand_in import device, vendor

vendor.install()


def _described(value):
    if not isinstance(value, torch.Tensor):
        return [_described(x) for x in value] if isinstance(value, tuple) else value
    return {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch."), "device": str(value.device)}


@pytest.fixture(autouse=True)
def _fresh_device():
    vendor.chip.version = vendor.ASCEND_910B
    vendor.calls.clear()
    device.counts.clear()
    yield
    # .ci/npu-schemas replays these calls on the real torch_npu.
    if log := os.environ.get("ATTNPASS_TEST_NPU_CALLS"):
        with open(log, "a") as file:
            for call in vendor.calls:
                print(json.dumps({name: _described(value) for name, value in vars(call).items()}), file=file)


@pytest.fixture(params=[vendor.ASCEND_910B, vendor.ASCEND_950], ids=["910B", "950"])
def chip(request, _fresh_device):
    vendor.chip.version = request.param
    return request.param
