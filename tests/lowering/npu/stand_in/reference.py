"""Fusion attention as its documentation describes it, on host tensors.

It raises on whatever the documentation forbids, and gives NaN where that promises nothing.
"""

import math

import torch

COMPRESSED = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


class IllegalCall(Exception):
    pass


def require(condition, rule):
    if not condition:
        raise IllegalCall(rule)


def _lengths(ends, total):
    ends = ends.tolist() if isinstance(ends, torch.Tensor) else ends
    require(ends and len(ends) <= 1024 and ends[-1] == total <= 10**6, "TND takes 1 to 1024 cumulative ends")
    lengths = [end - start for start, end in zip([0, *ends], ends, strict=False)]
    require(min(lengths) > 0, "a TND sequence is empty")
    return lengths


def _sequences(tensor, call, ends):
    """The tensor as a list of BNSD views."""
    if call.input_layout == "TND":
        return [x.transpose(0, 1)[None] for x in tensor.split(_lengths(ends, len(tensor)))]
    return [tensor if call.input_layout == "BNSD" else tensor.transpose(1, 2)]


def _check(call):
    query, key, value = call.query, call.key, call.value
    require(call.input_layout in ("BNSD", "BSND", "TND"), "the layout is not modelled")
    require(query.dim() == key.dim() == len(call.input_layout) and key.shape == value.shape, "rank, or K unlike V")
    require(query.dtype in (torch.float16, torch.bfloat16, torch.float32), "dtype")
    require(all(x is None or x.dtype == query.dtype for x in (key, value, call.pse)), "dtypes differ")
    require(query.numel() and key.numel() and query.size(-1) == key.size(-1) <= 768, "sizes")
    heads, kv_heads = (x.size(call.input_layout.index("N")) for x in (query, key))
    require(heads == call.head_num <= 256 and heads % kv_heads == 0, "heads")
    require(0 < call.keep_prob <= 1 and call.inner_precise in (0, 2), "keep_prob or inner_precise")
    require(call.padding_mask is None and call.prefix is None and call.sink is None, "an option is not modelled")
    if call.input_layout == "TND":
        require(call.actual_seq_qlen is not None and call.actual_seq_kvlen is not None, "TND needs its ends")
        require(len(call.actual_seq_qlen) == len(call.actual_seq_kvlen) and call.pse is None, "TND ends or pse")
    else:
        require(call.actual_seq_qlen is None and call.actual_seq_kvlen is None, "ends without TND")
        require(len(query) == len(key), "batch sizes differ")


def _blocked(call, batch, heads, queries, keys):
    mask, mode = call.atten_mask, call.sparse_mode
    require(mode in range(5), "the sparse mode is not modelled")
    if mask is None:
        return torch.zeros(queries, keys, dtype=torch.bool)  # whatever the mode says
    require(mask.dtype in (torch.bool, torch.uint8), "mask dtype")
    ahead = torch.arange(keys) - torch.arange(queries)[:, None]
    if mode in (0, 1):
        leading = [()] if call.input_layout == "TND" else [(), (1, 1), (batch, 1), (batch, heads)]
        require(tuple(mask.shape) in [(*x, queries, keys) for x in leading], f"mask shape {tuple(mask.shape)}")
        outside = (ahead > call.next_tockens) | (-ahead > call.pre_tockens)
        require(mode == 1 or (mask.bool() | ~outside).all(), "the window disagrees with the mask")
        return mask.bool()
    require(mask.shape == COMPRESSED.shape and mask.bool().equal(COMPRESSED), "modes 2 to 4 take the compressed mask")
    ahead = ahead if mode == 2 else ahead - (keys - queries)
    if mode == 4:
        require(call.pre_tockens >= 0 and call.next_tockens >= 0, "negative windows are not modelled")
        return (ahead > call.next_tockens) | (-ahead > call.pre_tockens)
    return ahead > 0


def _scores(call, query, key, scale):
    scores = query.float() @ _repeated(key, query).mT
    batch, heads, queries, keys = scores.shape
    if call.pse is not None:
        shapes = [(batch, heads, queries, keys), (batch, heads, 1, keys), (1, heads, queries, keys)]
        require(tuple(call.pse.shape) in shapes, f"pse shape {tuple(call.pse.shape)}")
        scores = scores + call.pse.float().where(call.pse.isfinite(), math.nan)
    return (scores * scale).masked_fill(_blocked(call, *scores.shape), -math.inf)  # an empty row ends in NaN


def _repeated(key, query):
    return key.float().repeat_interleave(query.size(1) // key.size(1), dim=1)


def _dropout(call, shape, seed):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(seed)) < call.keep_prob) / call.keep_prob


def statistics_shape(query, layout):
    return (*(query.transpose(1, 2) if layout == "BSND" else query).shape[:-1], 8)


def _statistics(tensor, call):
    return _sequences(tensor, call, call.actual_seq_qlen) if call.input_layout == "TND" else [tensor]


def _by_sequence(call, like_query, like_key, statistics):
    return zip(
        *(_sequences(x, call, call.actual_seq_qlen) for x in like_query),
        *(_sequences(x, call, call.actual_seq_kvlen) for x in like_key),
        *(_statistics(x, call) for x in statistics),
        strict=True,
    )


def forward(call, seed):
    _check(call)
    result = call.query.new_empty(call.query.shape)
    statistics = [torch.empty(statistics_shape(call.query, call.input_layout)) for _ in range(2)]
    for query, out, key, value, row_max, row_sum in _by_sequence(
        call, (call.query, result), (call.key, call.value), statistics
    ):
        scores = _scores(call, query, key, call.scale)
        row_max.copy_(scores.amax(-1, keepdim=True))
        weights = (scores - row_max[..., :1]).exp()
        row_sum.copy_(weights.sum(-1, keepdim=True))
        out.copy_(weights / row_sum[..., :1] * _dropout(call, weights.shape, seed) @ _repeated(value, query))
    return result, *statistics


def backward(call, seed):
    """From the saved statistics and output, so that wrong ones show."""
    _check(call)
    statistics = call.softmax_max, call.softmax_sum
    require(all(x.shape == statistics_shape(call.query, call.input_layout) for x in statistics), "statistics")
    require(all((x.shape, x.dtype) == (call.query.shape, call.query.dtype) for x in (call.dy, call.attention_in)), "dy")
    grads = [x.new_empty(x.shape) for x in (call.query, call.key, call.value)]
    for query, out, dy, dq, key, value, dk, dv, row_max, row_sum in _by_sequence(
        call, (call.query, call.attention_in, call.dy, grads[0]), (call.key, call.value, *grads[1:]), statistics
    ):
        weights = (_scores(call, query, key, call.scale_value) - row_max[..., :1]).exp() / row_sum[..., :1]
        kept, dy = _dropout(call, weights.shape, seed), dy.float()
        centred = dy @ _repeated(value, query).mT * kept - (dy * out.float()).sum(-1, keepdim=True)
        dscores = weights * centred * call.scale_value
        dq.copy_(dscores @ _repeated(key, query))
        dk.copy_((dscores.mT @ query.float()).unflatten(1, (key.size(1), -1)).sum(2))
        dv.copy_(((weights * kept).mT @ dy).unflatten(1, (key.size(1), -1)).sum(2))
    return grads
