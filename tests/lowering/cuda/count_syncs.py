"""Prints the host syncs of three calls of two layers, for each route, without and inside `reuse_plans`.

Without a GPU the tensors are on the stand-in accelerator of the NPU tests, which a process cannot get rid of again.
"""

import contextlib
import json
import warnings

import torch
import torch.nn.functional as F

import attnpass
from attnpass.compat import cuda
from tests.harness import padding
from tests.lowering.cuda import stand_in
from tests.lowering.cuda.runs import ON_GPU, OnCuda, documents, moved
from tests.lowering.cuda.test_varlen import operands, packed, padded
from tests.lowering.npu.stand_in import device


def syncs(call):
    if not ON_GPU:
        before = device.counts["syncs"]
        call()
        return device.counts["syncs"] - before
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        call()
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def count(attend, mask):
    def layers(q, k, v, mask):
        return attend(attend(q, k, v, mask), k, v, mask)

    torch.compiler.reset()
    compiled, inputs = OnCuda(layers, "varlen"), moved([*operands(), mask], "cuda" if ON_GPU else "npu")

    def step():
        out = compiled(*inputs)
        torch.autograd.grad(out, inputs[:3], out.detach())

    step()
    assert {site.kernel for site in compiled.sites} == {"varlen"}
    alone = syncs(step)
    with attnpass.reuse_plans():
        return [alone, syncs(step), syncs(step)]


def main():
    with contextlib.ExitStack() as stack:
        if not ON_GPU:
            device.install()
            stack.enter_context(stand_in.flash_on_cpu())
            cuda.has_kernel = lambda op, device: True  # the stand-in runs the CPU's kernels
        ids, dense = documents([10, 20], [30]), torch.rand(2, 1, 30, 30) < 0.5
        routes = {"padding": (padded, padding(30, 12, total=30)), "documents": (packed, ids)}
        routes["dense"] = F.scaled_dot_product_attention, dense
        print(json.dumps({name: count(*route) for name, route in routes.items()}))


if __name__ == "__main__":
    main()
