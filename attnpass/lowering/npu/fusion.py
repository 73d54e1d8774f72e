"""One call of fusion attention in the graph, with no host sync."""

import functools
import math
import operator
from typing import Any

import sympy
import torch
from torch.fx import Node

from attnpass.graph import operators
from attnpass.graph.nodes import example
from attnpass.lowering import repairs
from attnpass.lowering.kernel import Attended, Choice, Kernel
from attnpass.lowering.npu import vendor
from attnpass.lowering.npu.arguments import Arguments, arguments_for, emit_operands, extent, static_window
from attnpass.lowering.varlen import ORDER
from attnpass.masks.emit import Emitter
from attnpass.masks.terms import TRUE, Term
from attnpass.plans.inputs import check_table
from attnpass.plans.skipping import Skipping
from attnpass.site import Site


def _compressed_mask(like: torch.Tensor) -> torch.Tensor:
    """A compiler that traces this gets a mask of its own, since it may reuse an operator's result as scratch memory."""
    return (vendor.compressed_mask if type(like) is torch.Tensor else vendor.new_compressed_mask)(like.device)


COMPRESSED_MASK = operators.composite("npu_compressed_mask(Tensor like) -> Tensor", _compressed_mask)


def select(site: Site, requested: bool) -> Choice:
    arguments = arguments_for(site)
    window = vendor.EVERY_KEY if arguments.keep is TRUE else static_window(site) or vendor.GIVEN_MASK
    if not requested and window is vendor.GIVEN_MASK:
        check_table(site, math.prod(_mask_shape(site, arguments.keep)))
    if not requested and arguments.added is not None:
        check_table(site, math.prod(_pse_shape(site, arguments.added)))
    skips = Skipping.SOME if window.is_compressed else Skipping.NONE
    return Choice(functools.partial(_emit, site, arguments, window), skips)


def _emit(site: Site, arguments: Arguments, window: vendor.Window, emitter: Emitter) -> Attended:
    problem, builder, call = site.problem, emitter.builder, emitter.call
    query, key, value = emit_operands(site, arguments, emitter)
    options: dict[str, Any] = {"scale": problem.scale, **window.options}
    seen = None
    if window.is_compressed:
        options["atten_mask"] = builder.shared(
            (COMPRESSED_MASK, builder.device),
            lambda: call(COMPRESSED_MASK, call(torch.empty, 0, device=builder.device)),
        )
    elif window is vendor.GIVEN_MASK:
        keep, _, seen = repairs.opened(emitter.tensor(arguments.keep, site.axes), None, site, emitter)
        shape = _mask_shape(site, arguments.keep)
        options["atten_mask"] = builder.shared(
            (_emit, keep, shape), lambda: call("contiguous", builder.expand(call(torch.logical_not, keep), shape))
        )
    if arguments.added is not None:
        added, shape = emitter.tensor(arguments.added, site.axes), _pse_shape(site, arguments.added)
        options["pse"], seen = builder.shared((_pse, added, shape), lambda: _pse(added, shape, emitter))
        # The kernel scales `pse` along with the scores. Dividing the bias by the scale would round it or overflow.
        query, options["scale"] = query if problem.scale == 1 else call(torch.mul, query, problem.scale), 1.0
    if problem.dropout:
        options["keep_prob"] = 1 - problem.dropout
    op = vendor.forward_op(site.place.destination.compiler)
    results = call(op, query, key, value, site.axes.head.size, arguments.layout, **options)
    out = builder.permute(builder.cast(call(operator.getitem, results, 0), problem.dtype), ORDER[arguments.layout])
    return Attended(repairs.restored(out, seen, site, emitter, arguments.added is None and problem.reading.averages))


def _mask_shape(site: Site, keep: Term) -> tuple[sympy.Expr, ...]:
    return vendor.legal_mask_shape(extent(keep, site.axes), [axis.size for axis in site.axes])


def _pse_shape(site: Site, added: Term) -> tuple[sympy.Expr, ...]:
    """The smallest of [B,N,1,K], [1,N,Q,K] and [B,N,Q,K]."""
    batch, _, queries, _ = extent(added, site.axes)
    return site.axes.batch.size if queries == 1 else batch, site.axes.head.size, queries, site.axes.key.size


def _pse(added: Node, shape: tuple[sympy.Expr, ...], emitter: Emitter) -> tuple[Node, Node | None]:
    """A bias with the same softmax that is far from overflow, and which rows have a score above -inf."""
    call, seen = emitter.call, None
    if example(added).dtype != torch.float16:  # which gets here only with a finite fill and no other bias
        highest = call(torch.amax, added, -1, keepdim=True)
        seen = call(torch.ne, highest, -math.inf)
        # Down here the scores are swallowed, so all that matters is which entries tie for the highest of their row.
        weightless = call(torch.logical_and, call(torch.le, added, vendor.LOWEST_PSE), call(torch.lt, added, highest))
        added = call(torch.where, weightless, 2 * vendor.LOWEST_PSE, call("clamp_min", added, vendor.LOWEST_PSE))
    return call("contiguous", emitter.builder.expand(added, shape)), seen


NPU_FUSION_ATTENTION = Kernel(
    "npu_fusion_attention", "Ascend's fusion attention with a sparse mode, a mask or a bias; no host sync.", select
)
