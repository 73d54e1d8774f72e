"""Eager's value for rows without a visible key, for kernels that have none of their own or the wrong one."""

import math

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch.fx import Node

from attnpass.masks import algebra
from attnpass.masks.bounds import within
from attnpass.masks.emit import Emitter
from attnpass.masks.terms import TRUE, ZERO
from attnpass.site import Axes, Site


def sure_keys(keep: Boolean, axes: Axes) -> list[sympy.Expr]:
    """Keys, in terms of the query, that it sees whatever the data are."""
    query, key = axes.query, axes.key
    guesses = query.value, algebra.expanded(query.value + key.size - query.size), ZERO, key.size - 1
    return [x for x in guesses if within(x, key.size) and algebra.substitute(keep, {key: x}) is TRUE]


def restored(out: Node, seen: Node, site: Site, averages: bool, emitter: Emitter) -> Node:
    """`out` where `seen` says that the row has a key. Both are [batch, head, query, feature], or broadcast to it.

    With `averages` the fill is finite and swallows the scores, so the other rows weigh all keys alike.
    """
    if averages:
        return emitter.call(torch.where, seen, out, _average(site, emitter))
    return emitter.call(torch.where, seen, out, 0.0 if site.empty_rows == "zero" else math.nan)


def _average(site: Site, emitter: Emitter) -> Node:
    call, builder = emitter.call, emitter.builder
    value = emitter.whole(site.value.term, site.value.axes)
    mean = call(torch.mean, value, -2, keepdim=True)
    if not (site.differentiable and site.mask.adds_score):
        return _for_each_query_head(mean, site, emitter)
    # The fill swallows the scores but not their gradient, which is that of Q K^T (V - mean) * scale / keys.
    # Both products below are zero in value, carry that gradient, and are linear in the number of tokens.
    wide = torch.promote_types(site.dtype, torch.float32)
    query, key = (builder.cast(emitter.whole(x.term, x.axes), wide) for x in (site.query, site.key))
    centred = builder.cast(call("detach", call(torch.sub, value, mean)), wide)
    centred = call(torch.div, call(torch.mul, centred, site.scale), site.axes.key.size)
    fixed_query, fixed_key = call("detach", query), call("detach", key)
    result = _for_each_query_head(mean, site, emitter)
    for left, right in (
        (call(torch.sub, query, fixed_query), fixed_key),
        (fixed_query, call(torch.sub, key, fixed_key)),
    ):
        mixed = _for_each_query_head(call(torch.matmul, call("transpose", right, -1, -2), centred), site, emitter)
        result = call(torch.add, result, builder.cast(call(torch.matmul, left, mixed), site.dtype))
    return result


def _for_each_query_head(node: Node, site: Site, emitter: Emitter) -> Node:
    group = algebra.floor_div(site.axes.head.size, site.key.axes[1].size)
    if group == 1:
        return node
    repeated = emitter.call("expand", emitter.call("unsqueeze", node, 2), (-1, -1, group, -1, -1))
    return emitter.call("flatten", repeated, 1, 2)
