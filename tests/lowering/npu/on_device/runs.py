"""Runs a function on the stand-in device, compares it with CPU eager, and says what the device was asked to do."""

from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from tests.harness import Compiled, assert_same, with_gradients
from tests.lowering.npu.stand_in import device, vendor

COMPRESSED_BYTES = 2048 * 2048


def moved(values, to="npu"):
    return tree_map_only(torch.Tensor, lambda x: x.detach().to(to).requires_grad_(x.requires_grad), values)


@dataclass
class Run:
    result: object  # on the CPU
    calls: list  # of the forward operators
    syncs: int

    @classmethod
    def of(cls, function, *args):
        first, syncs = len(vendor.calls), device.counts["syncs"]
        result = function(*args)
        syncs = device.counts["syncs"] - syncs
        return cls(moved(result, "cpu"), [call for call in vendor.calls[first:] if "grad" not in call.name], syncs)

    @property
    def forms(self):
        """The distinct (layout, sparse mode) of the calls."""
        return {(call.input_layout, call.sparse_mode) for call in self.calls}

    @property
    def mask_bytes(self):
        """Of the distinct boolean masks that the kernel got."""
        masks = [call.atten_mask for call in self.calls if call.atten_mask is not None]
        return sum({mask.data_ptr(): mask.numel() for mask in masks}.values())

    @property
    def call(self):
        (only,) = self.calls
        return only


class OnDevice(Compiled):
    def __init__(self, function, **options):
        super().__init__(function, **options)
        self.eager = function

    def check(self, *args):
        """Assert that outputs and gradients equal eager's on the CPU."""
        run = Run.of(with_gradients, self, *moved(args))
        # The CPU's fused kernel has a gradient of its own on rows that are all finfo.min.
        with sdpa_kernel(SDPBackend.MATH):
            assert_same(run.result, with_gradients(self.eager, *args))
        return run


def indices(query, key):
    return torch.arange(query.size(-2), device=query.device)[:, None], torch.arange(key.size(-2), device=key.device)
