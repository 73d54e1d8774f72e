"""Kernels for `attnpass selfcheck --import` to find fault with."""

import os

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnpass


@attnpass.register_kernel
def dies(query, key, value, scale, bias):
    """Ends its process, as a segmentation fault does."""
    os._exit(11)


@attnpass.register_kernel
def raises(query, key, value, scale, bias):
    raise RuntimeError("out of order")


@attnpass.register_kernel
def scales_its_bias(query, key, value, scale, bias):
    return torch.softmax((query @ key.mT + bias) * scale, -1) @ value


@attnpass.register_kernel
def unmasked(query, key, value, scale):
    return sdpa(query, key, value, scale=scale)
