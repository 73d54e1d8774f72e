"""One call of fusion attention in the graph, with no host sync."""

import math
import operator
from typing import Any

import sympy
import torch
from torch.fx import Node

from attnpass.graph.nodes import example
from attnpass.lowering import empty_rows
from attnpass.lowering.kernel import Attended, Kernel, Skipping
from attnpass.lowering.npu import ops, vendor
from attnpass.lowering.npu.operands import emit_operands, extent, heads_first, layout_of
from attnpass.lowering.npu.reading import SWALLOWING_FILL, check_table_for_flex, read, static_window
from attnpass.masks.describe import band
from attnpass.masks.emit import Emitter
from attnpass.masks.terms import Term, is_size
from attnpass.site import Site


def check(site: Site, requested: bool) -> None:
    reading = read(site)
    if requested:
        return
    if static_window(site, reading.keep) is None:
        check_table_for_flex(site, _mask_shape(site, reading.keep))
    if reading.added is not None:
        check_table_for_flex(site, _pse_shape(site, reading.added))


def emit(site: Site, emitter: Emitter) -> Attended:
    reading, layout, call, shared = read(site), layout_of(site), emitter.call, emitter.builder.shared
    query, key, value = emit_operands(site, emitter, layout, reading.dtype)
    window = static_window(site, reading.keep) or vendor.GIVEN_MASK
    options: dict[str, Any] = {"scale": site.scale, **window.options}
    seen = None
    if window.is_compressed:
        options["atten_mask"] = shared((ops.compressed_mask, emitter.builder.device), lambda: _compressed(emitter))
    elif window is vendor.GIVEN_MASK:
        keep, shape = emitter.tensor(reading.keep, site.axes), _mask_shape(site, reading.keep)
        options["atten_mask"], seen = shared((_blocked, keep, shape), lambda: _blocked(keep, shape, emitter))
    if reading.added is not None:
        added, shape = emitter.tensor(reading.added, site.axes), _pse_shape(site, reading.added)
        options["pse"], seen = shared((_pse, added, shape), lambda: _pse(added, shape, emitter))
        # The kernel scales `pse` along with the scores. Dividing the bias by the scale would round it or overflow.
        query, options["scale"] = query if site.scale == 1 else call(torch.mul, query, site.scale), 1.0
    if site.dropout:
        options["keep_prob"] = 1 - site.dropout
    results = call(vendor.forward_op(), query, key, value, site.axes.head.size, layout, **options)
    out = heads_first(emitter.builder.cast(call(operator.getitem, results, 0), site.dtype), emitter, layout)
    return Attended(out if seen is None else empty_rows.restored(out, seen, site, reading.averages_empty_rows, emitter))


def _mask_shape(site: Site, keep: Term) -> tuple[sympy.Expr, ...]:
    return vendor.legal_mask_shape(extent(keep, site.axes), [axis.size for axis in site.axes])


def _pse_shape(site: Site, added: Term) -> tuple[sympy.Expr, ...]:
    """The smallest of [B,N,1,K], [1,N,Q,K] and [B,N,Q,K]."""
    batch, _, queries, _ = extent(added, site.axes)
    return site.axes.batch.size if queries == 1 else batch, site.axes.head.size, queries, site.axes.key.size


def _compressed(emitter: Emitter) -> Node:
    return emitter.call(ops.compressed_mask, emitter.call(torch.empty, 0, device=emitter.builder.device))


def _blocked(keep: Node, shape: tuple[sympy.Expr, ...], emitter: Emitter) -> tuple[Node, Node]:
    """The mask in the kernel's polarity with its empty rows opened, and which rows have a key."""
    call = emitter.call
    seen = call(torch.any, keep, -1, keepdim=True)
    blocked = call(torch.logical_and, call(torch.logical_not, keep), seen)
    return call("contiguous", emitter.builder.expand(blocked, shape)), seen


def _pse(added: Node, shape: tuple[sympy.Expr, ...], emitter: Emitter) -> tuple[Node, Node | None]:
    """A bias with the same softmax that is far from overflow, and which rows have a score above -inf."""
    call, seen = emitter.call, None
    if example(added).dtype != torch.float16:  # which gets here only with a finite fill and no other bias
        highest = call(torch.amax, added, -1, keepdim=True)
        seen = call(torch.ne, highest, -math.inf)
        # Down here the scores are swallowed, so all that matters is which entries tie for the highest of their row.
        weightless = call(torch.logical_and, call(torch.le, added, SWALLOWING_FILL), call(torch.lt, added, highest))
        added = call(torch.where, weightless, 2 * SWALLOWING_FILL, call("clamp_min", added, SWALLOWING_FILL))
    return call("contiguous", emitter.builder.expand(added, shape)), seen


def skips(site: Site) -> Skipping:
    behind, ahead, others = band(site.whole_mask.keep, site.axes.query, site.axes.key)
    is_window = not others and all(limit is None or is_size(limit) for limit in (behind, ahead))
    return Skipping.SOME if is_window and (behind, ahead) != (None, None) else Skipping.NONE


NPU_FUSION_ATTENTION = Kernel(
    "npu_fusion_attention",
    "Ascend's fusion attention with a sparse mode, a mask or a bias; no host sync.",
    check,
    emit,
    skips=skips,
)
