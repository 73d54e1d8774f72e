"""Strict references for the kernels that only a GPU has. Each refuses what the real one refuses or gets wrong."""

import contextlib
import copy
import math

import torch
import torch.nn.functional as F

from attnpass import compat
from attnpass.lowering.cuda import limits


def _is_aligned(x):
    return x.stride(-1) == 1 and not any(
        n * x.itemsize % 16 for n in (x.storage_offset(), x.size(-1), *x.stride()[:-1])
    )


def _fused_sdpa(query, key, value, mask, *, is_causal, enable_gqa, **options):
    """Refuses a call for which CUDA has no fused kernel, or a faulty one."""
    assert all(map(_is_aligned, (query, key, value)))
    if enable_gqa:
        _check_operands(query, key, value)
        assert mask is None
        assert not is_causal or query.size(2) == key.size(2)
    if mask is not None and mask.is_floating_point():
        assert (mask.dtype, mask.stride(-1), mask.storage_offset() * mask.itemsize % 16) == (query.dtype, 1, 0)
        assert not mask.requires_grad or any(x.requires_grad for x in (query, key, value))
        assert (mask.amax(-1) > -2e38).all()  # in base 2 such a row is all -inf
    return F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=is_causal, enable_gqa=enable_gqa, **options
    )


@torch._dynamo.register_backend
def only_fused_sdpa(module, inputs):
    """A `compiler` for graphs in which attnpass wrote every SDPA call."""
    module = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        node.target = _fused_sdpa
    module.recompile()
    return module


def _check_operands(query, key, value):
    assert query.dtype == key.dtype == value.dtype in limits.FLASH_DTYPES
    assert key.shape == value.shape
    assert query.size(-1) == key.size(-1) <= 256
    assert query.size(-1) % 8 == 0
    assert query.size(1) % key.size(1) == 0
    assert all(map(_is_aligned, (query, key, value)))


def _causal_from_end(query, key, value, scale):
    key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    queries, keys = query.size(-2), key.size(-2)
    assert queries <= keys
    hidden = torch.arange(keys) > torch.arange(keys - queries, keys)[:, None]
    scores = (query @ key.mT * scale).masked_fill(hidden, -math.inf)
    return scores.softmax(-1) @ value, scores.logsumexp(-1)


def _gradients(operands, scale, grad, out, log_sum_exp):
    with compat.autograd_inside_op():
        inputs = [x.detach().requires_grad_() for x in operands]
        again, statistics = _causal_from_end(*inputs, scale)
        torch.testing.assert_close(log_sum_exp, statistics, equal_nan=True)
        torch.testing.assert_close(out, again.to(out.dtype), equal_nan=True)
        return torch.autograd.grad(again, inputs, grad.float())


def _flash_forward(query, key, value, dropout=0.0, is_causal=False, debug=False, *, scale):
    _check_operands(query, key, value)
    assert is_causal
    assert not dropout
    out, log_sum_exp = _causal_from_end(query.float(), key.float(), value.float(), scale)
    unused = (torch.zeros(shape, dtype=torch.uint64) for shape in (2, ()))
    lengths = query.size(2), key.size(2)
    return torch.empty_like(query).copy_(out), log_sum_exp, None, None, *lengths, *unused, query.new_empty(0)


def _flash_backward(grad, query, key, value, out, log_sum_exp, *_, scale):
    parts = _gradients([x.float() for x in (query, key, value)], scale, grad, out, log_sum_exp)
    return tuple(torch.empty_like(x).copy_(part) for x, part in zip((query, key, value), parts, strict=True))


@contextlib.contextmanager
def flash_on_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_flash_attention", _flash_forward, "CPU")
        library.impl("_scaled_dot_product_flash_attention_backward", _flash_backward, "CPU")
        yield
