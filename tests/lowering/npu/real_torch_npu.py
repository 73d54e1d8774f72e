"""The part of .ci/npu-schemas that runs with the real torch_npu, over empty CANN libraries. It computes no numbers."""

import collections
import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import torch_npu
from torch._subclasses.fake_tensor import FakeTensorMode
from torch_npu.op_plugin.meta import _meta_registrations

from attnpass.compat import npu
from attnpass.lowering.npu import vendor
from tests.harness import Compiled
from tests.lowering.npu.stand_in.schemas import SCHEMAS


def use_chip(version):
    torch_npu.npu.get_soc_version = _meta_registrations.get_soc_version = lambda: version


def check_schemas():
    for name, schema in SCHEMAS.items():
        real = getattr(torch.ops.npu, name).default._schema
        assert str(real) == str(torch._C.parse_schema(f"npu::{name}{schema}")), real


def fake(value):
    if not isinstance(value, dict):
        return value
    return torch.empty(value["shape"], dtype=getattr(torch, value["dtype"]), device=value["device"])


def replay(log):
    """Each recorded call must be accepted, and give the shapes and dtypes that the stand-in gave."""
    counts = collections.Counter()
    for line in sorted(set(log.read_text().splitlines())):
        call = json.loads(line)
        name, expected = call.pop("name"), call.pop("results")
        with FakeTensorMode():
            results = getattr(torch.ops.npu, name).default(**{key: fake(value) for key, value in call.items()})
            for real, ours in zip(results[:3], map(fake, expected), strict=False):
                assert (real.shape, real.dtype) == (ours.shape, ours.dtype), line
        counts[name] += 1
    assert counts.keys() == SCHEMAS.keys(), counts
    return counts


def layers(q, k, v, live, bias):
    i, j = torch.arange(q.size(1), device=q.device)[:, None], torch.arange(k.size(1), device=q.device)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    sdpa = F.scaled_dot_product_attention
    return [
        sdpa(q, k, v),
        sdpa(q, k, v, is_causal=True),
        sdpa(q, q, q, (i >= i.T) & (i - 4 < i.T)),
        sdpa(q, k, v, (i * j) % 3 == 1),
        sdpa(q, k, v, bias),
        sdpa(q, k, v, live[:, None, None]),
    ]


def check_compiling(version, dynamic):
    """The whole backend on fake NPU tensors, with torch_npu's own SDPA behind the traced graph."""
    torch.compiler.reset()
    use_chip(version)
    compiled = Compiled(layers, dynamic=dynamic)
    with FakeTensorMode():
        q, k, v = (torch.empty(2, length, 4, 16, dtype=torch.bfloat16, device="npu:0") for length in (24, 9, 9))
        results = compiled(q, k, v, q.new_empty(2, 9, dtype=torch.bool), q.new_empty(24, 9))
    assert [x.shape for x in results] == [(2, 4, 24, 16)] * 6
    assert [site.kernel for site in compiled.sites] == ["npu_fusion_attention"] * 5 + ["npu_fusion_varlen"]
    ops = torch.ops.npu
    op = ops.npu_fusion_attention if version == vendor.ASCEND_950 else ops.npu_fusion_attention_v3.default
    assert compiled.count(op) == 5


if __name__ == "__main__":
    # Without a driver the runtime cannot start, but the package can still name the chip.
    torch_npu.npu._lazy_init, torch.npu.is_available = lambda: None, lambda: False
    assert npu.soc_version() == vendor.ASCEND_910B
    assert _meta_registrations._ASCEND950_SOC_VERSION == vendor.ASCEND_950
    check_schemas()
    replayed = replay(Path(sys.argv[1]))
    for chip in (vendor.ASCEND_910B, vendor.ASCEND_950):
        for symbolic in (False, True):
            check_compiling(chip, symbolic)
    print(f"torch-npu {torch_npu.__version__} accepted every distinct call: {dict(replayed)}")
