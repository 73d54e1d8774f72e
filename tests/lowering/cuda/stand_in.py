"""Strict references for the kernels that only a GPU has. Each refuses what the real one refuses or gets wrong."""

import contextlib
import copy
import importlib
import itertools
import math
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import noop_mask

from attnpass import compat
from attnpass.lowering.cuda import limits

flex_ops = importlib.import_module("torch._higher_order_ops.flex_attention")
flash_calls, flex_calls = [], []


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


@torch._dynamo.register_backend
def inductor_with_cpu_flex(module, inputs):
    """A `compiler` that runs generated flex calls on Inductor's CPU kernel, which fails if it is fused with more."""
    return torch._inductor.compile(module, inputs, {"epilogue_fusion": False})


def _check_operands(query, key, value):
    assert query.dtype == key.dtype == value.dtype in limits.FLASH_DTYPES
    assert key.shape == value.shape
    assert query.size(-1) == key.size(-1) <= 256
    assert query.size(-1) % 8 == 0
    assert query.size(1) % key.size(1) == 0
    assert all(map(_is_aligned, (query, key, value)))


def _one_sequence(query, key, value, left, right, scale):
    """[..., head, token, feature] in float32, with the window counted from the bottom right."""
    key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    queries, keys = query.size(-2), key.size(-2)
    assert queries <= keys or left == right == -1
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    scores = (query @ key.mT * scale).masked_fill(hidden, -math.inf)
    return scores.softmax(-1) @ value, scores.logsumexp(-1)


def _sequences(query, key, value, query_starts, key_starts, max_q, max_k, is_causal, options):
    """Yields each sequence's slices, float32 operands and settings."""
    _check_operands(query, key, value)
    assert query.dim() == 3
    assert query_starts.shape == key_starts.shape
    left, right = options["window_size_left"], options["window_size_right"]
    assert is_causal == ((left, right) == (-1, 0))
    assert options["scale"] > 0
    sides = []
    for starts, tokens, longest in ((query_starts, query, max_q), (key_starts, key, max_k)):
        assert starts.dtype == torch.int32
        assert starts.is_contiguous()
        assert starts[0] == 0
        assert starts[-1] <= len(tokens)
        assert 0 < starts.diff().min() <= starts.diff().max() <= longest
        sides.append(list(itertools.starmap(slice, itertools.pairwise(starts.tolist()))))
    for rows, columns in zip(*sides, strict=True):
        operands = [x.transpose(0, 1).float() for x in (query[rows], key[columns], value[columns])]
        yield rows, columns, operands, (left, right, options["scale"])


def varlen_forward(query, key, value, query_starts, key_starts, max_q, max_k, dropout, is_causal, debug, **options):
    out = torch.full_like(query, math.nan)  # what no sequence covers stays uninitialised
    log_sum_exp = torch.full((query.size(1), len(query)), math.nan)
    problem = query, key, value, query_starts, key_starts, max_q, max_k, is_causal, options
    for rows, _, operands, settings in _sequences(*problem):
        part, log_sum_exp[:, rows] = _one_sequence(*operands, *settings)
        out[rows] = part.transpose(0, 1)
    window = options["window_size_left"], options["window_size_right"]
    lengths = query_starts.diff().tolist(), key_starts.diff().tolist()
    flash_calls.append(SimpleNamespace(queries=lengths[0], keys=lengths[1], window=window, kv_heads=key.size(1)))
    return out, log_sum_exp, torch.zeros(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def _gradients(operands, settings, grad, out, log_sum_exp):
    with compat.autograd_inside_op():
        inputs = [x.detach().requires_grad_() for x in operands]
        again, statistics = _one_sequence(*inputs, *settings)
        torch.testing.assert_close(log_sum_exp, statistics, equal_nan=True)
        torch.testing.assert_close(out, again.to(out.dtype), equal_nan=True)
        return torch.autograd.grad(again, inputs, grad.float())


def varlen_backward(grad, query, key, value, out, log_sum_exp, *rest, **options):
    *lengths, _, is_causal, _, _ = rest
    assert log_sum_exp.is_contiguous()
    assert lengths[2] > 1 or query.size(1) == key.size(1)
    totals = [torch.full_like(x, math.nan) for x in (query, key, value)]
    for rows, columns, operands, settings in _sequences(query, key, value, *lengths, is_causal, options):
        parts = _gradients(operands, settings, *(x[rows].transpose(0, 1) for x in (grad, out)), log_sum_exp[:, rows])
        for total, place, part in zip(totals, (rows, columns, columns), parts, strict=True):
            total[place] = part.transpose(0, 1)
    return tuple(totals)


def _flash_forward(query, key, value, dropout=0.0, is_causal=False, debug=False, *, scale):
    _check_operands(query, key, value)
    assert is_causal
    assert not dropout
    out, log_sum_exp = _one_sequence(query.float(), key.float(), value.float(), -1, 0, scale)
    unused = (torch.zeros(shape, dtype=torch.uint64) for shape in (2, ()))
    lengths = query.size(2), key.size(2)
    return torch.empty_like(query).copy_(out), log_sum_exp, None, None, *lengths, *unused, query.new_empty(0)


def _flash_backward(grad, query, key, value, out, log_sum_exp, *_, scale):
    parts = _gradients([x.float() for x in (query, key, value)], (-1, 0, scale), grad, out, log_sum_exp)
    return tuple(torch.empty_like(x).copy_(part) for x, part in zip((query, key, value), parts, strict=True))


@contextlib.contextmanager
def flash_on_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", varlen_forward, "CPU")
        library.impl("_flash_attention_backward", varlen_backward, "CPU")
        library.impl("_scaled_dot_product_flash_attention", _flash_forward, "CPU")
        library.impl("_scaled_dot_product_flash_attention_backward", _flash_backward, "CPU")
        yield


def listed(counts, indices):
    """The boolean grid that a pair of block lists stands for."""
    assert counts.dtype == indices.dtype == torch.int32
    assert counts.is_contiguous()
    assert indices.is_contiguous()
    assert counts.shape == indices.shape[:-1]
    in_use = torch.arange(indices.size(-1), device=indices.device) < counts[..., None]
    # The kernels stop after as many keys as there are, so a block that the end cuts off must come last.
    assert ((indices.diff() > 0) | ~in_use[..., 1:]).all()
    return torch.zeros_like(in_use).scatter(-1, indices.long(), in_use)


@contextlib.contextmanager
def flex_obeying_blocks():
    """Uncompiled FlexAttention ignores the block lists. This makes it follow them, as the compiled kernels do."""
    unblocked = flex_ops._math_attention_inner

    def blocked(query, key, value, score_mod, blocks, scale, options, score_captures=(), mask_captures=()):
        if blocks[-2] == 1 << 30:
            return unblocked(query, key, value, score_mod, blocks, scale, options, score_captures, mask_captures)
        lengths, lists, block = (query.size(2), key.size(2)), blocks[2:10], blocks[-2]
        assert tuple(blocks[:2]) == lengths
        assert min(query.size(3), value.size(3)) >= 16
        partial = listed(*lists[:2])
        full = torch.zeros_like(partial) if lists[2] is None else listed(*lists[2:4])
        assert partial.shape == full.shape
        assert not (partial & full).any()
        for grid, transposed in ((partial, lists[4:6]), (full, lists[6:8])):
            assert transposed[0] is None or listed(*transposed).equal(grid.mT)
        rows, columns = (torch.arange(length, device=query.device) // block for length in lengths)
        assert (partial | full).sum() == (partial | full)[..., : rows[-1] + 1, : columns[-1] + 1].sum()
        flex_calls.append(SimpleNamespace(partial=partial, full=full))

        problem = query, key, value, score_mod
        scores, masked = unblocked(*problem, blocks, scale, options, score_captures, mask_captures)
        _, unmasked = unblocked(*problem, (*blocks[:-1], noop_mask), scale, options, score_captures, ())
        in_full, in_partial = (grid[:, :, rows][..., columns] for grid in (full, partial))
        result = torch.where(in_full, unmasked, torch.where(in_partial, masked, -math.inf))
        # The Triton kernel works in base 2, where finfo.min overflows.
        return scores, result.where(result * math.log2(math.e) != -math.inf, -math.inf)

    with mock.patch.object(flex_ops, "_math_attention_inner", blocked):
        yield
