"""Runs vllm-omni's attention layer and mindiesd's Python on the stand-in device. .ci/npu-schemas installs them.

What they import of vllm and of the vendor's native code is replaced by mocks.
"""

import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F

from tests.harness import Compiled, assert_same, padding, qkv
from tests.lowering.npu.on_device.runs import Run, moved
from tests.lowering.npu.stand_in import vendor

LENGTH = 2048  # below it mindiesd itself turns from laser to fusion attention


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, *prefixes):
        self.prefixes = prefixes

    def find_spec(self, name, path, target=None):
        is_absent = any(name == x or name.startswith(f"{x}.") for x in self.prefixes)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_absent else None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec, __name__=spec.name)

    def exec_module(self, module):
        pass


def without_its_init(package):
    """The top of these packages imports all else, which needs their native code."""
    spec = importlib.util.find_spec(package)
    module = sys.modules[package] = importlib.util.module_from_spec(spec)
    return module


def half(queries, keys):
    return qkv(queries, keys, batch=1, heads=1, size=16, dtype=torch.float16)


def real_mindiesd():
    from tests.lowering.npu.stand_in import mindiesd as laser

    sys.meta_path.insert(0, Absent("mindiesd.layers.register_ops"))
    package = without_its_init("mindiesd")
    without_its_init("mindiesd.layers"), without_its_init("mindiesd.layers.flash_attn")
    from mindiesd.utils import get_platform

    get_platform.get_npu_device = lambda: get_platform.NPUDevice.A2
    get_platform.is_a5_device = lambda: False
    from mindiesd.layers.flash_attn.attention_forward import attention_forward

    package.attention_forward = attention_forward
    return package, laser.calls


def check_the_rewrite_of_laser_calls(mindiesd, laser_calls):
    def attend(q, k, v):
        return mindiesd.attention_forward(q, k, v, head_first=True, opt_mode="manual", layout="BNSD")

    compiled, heads = Compiled(attend, compiler="eager", fullgraph=False), half(LENGTH + 256, LENGTH)
    assert_same(Run.of(compiled, *moved(heads)).result, F.scaled_dot_product_attention(*heads))
    assert (compiled.site.spelling, compiled.site.kernel, laser_calls) == ("laser", "npu_fusion_attention", [])


def real_layer():
    elsewhere = ["config", "diffusion_kv", "distributed", "forward_context", "model_metadata", "attention.parallel"]
    sys.meta_path.insert(0, Absent("vllm", "vllm_omni.platforms", *(f"vllm_omni.diffusion.{x}" for x in elsewhere)))
    without_its_init("vllm_omni"), without_its_init("vllm_omni.diffusion")
    from vllm_omni.diffusion import config, forward_context
    from vllm_omni.diffusion.attention import parallel
    from vllm_omni.diffusion.attention.backends.registry import DiffusionAttentionBackendEnum as Backends
    from vllm_omni.diffusion.attention.parallel import base
    from vllm_omni.platforms import current_omni_platform as platform

    import attnpass.vllm_omni

    platform.get_diffusion_attn_backend_cls = lambda **_: Backends.TORCH_SDPA.get_path()
    config.get_current_diffusion_config_or_none = forward_context.is_forward_context_available = lambda: None
    alone = SimpleNamespace(
        name="none", enabled=False, pre_attention=lambda *x: (*x, None), post_attention=lambda out, _: out
    )
    parallel.build_parallel_attention_strategy = base.NoParallelAttention = lambda **_: alone
    attnpass.vllm_omni.register()
    from vllm_omni.diffusion.attention.layer import Attention

    return Attention(num_heads=1, head_size=16, causal=False, softmax_scale=0.25)


def check_vllm_omni(layer, laser_calls):
    from vllm_omni.diffusion.attention.backends.abstract import AttentionMetadata

    for keys, live, takes_laser in ((77, None, False), (LENGTH, 300, False), (LENGTH, None, True)):
        heads, mask = half(LENGTH, keys), None if live is None else padding(live, total=keys)
        tokens = moved([x.transpose(1, 2).contiguous() for x in heads])
        run = Run.of(layer, *tokens, AttentionMetadata(attn_mask=moved(mask)))
        assert_same(run.result.transpose(1, 2), F.scaled_dot_product_attention(*heads, mask))
        assert (len(run.calls), len(laser_calls)) == ((0, 1) if takes_laser else (1, 0))


if __name__ == "__main__":
    os.environ |= {"MINDIE_SD_FA_TYPE": "ascend_laser_attention", "MINDIE_SD_ATTENTION_DYNAMO_DISABLE": "0"}
    os.environ["ATTNPASS_VLLM_OMNI"] = "1"
    vendor.install()
    with torch.no_grad():
        package, calls = real_mindiesd()
        check_the_rewrite_of_laser_calls(package, calls)
        check_vllm_omni(real_layer(), calls)
    print("vllm-omni and mindiesd", importlib.metadata.version("mindiesd"), "work on the stand-in device.")
