"""torch's FlexAttention shader. A dry run of the legaliser decides here what `hook` will do inside Inductor."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from attnpass import compat
from attnpass.compat import mps as compat_mps
from attnpass.errors import Declined
from attnpass.graph.builder import Builder
from attnpass.graph.nodes import example, shape_of
from attnpass.lowering import flex
from attnpass.lowering.kernel import Kernel, skips_as_written
from attnpass.lowering.mps import dense
from attnpass.lowering.mps.call import FlexCall, body_of
from attnpass.lowering.mps.captures import Form, Numbers
from attnpass.lowering.mps.legalise import Legal, legalise
from attnpass.lowering.mps.statistics import ignoring_unread_statistics
from attnpass.masks.emit import Emitter
from attnpass.site import Site

_METAL_BUFFERS = 31
_FIXED_BUFFERS = 5  # the output, Q, K, V and the sizes
MASK_OUTSIDE = "mask_outside_shader"


@dataclass(frozen=True)
class _DryRun:
    rewrites: tuple[str, ...]
    reads_dynamic_tensor: bool


# A site is checked, reported on and emitted in separate calls, and tracing its mods once is enough.
_dry_runs: weakref.WeakKeyDictionary[Node, _DryRun] = weakref.WeakKeyDictionary()


def check(site: Site, requested: bool) -> None:
    flex.check(site, requested)
    if not compat_mps.has_flex_lowering():
        raise Declined("FlexAttention on MPS needs torch 2.13.")
    if site.result.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise Declined(f"The shader does not take {site.result.dtype}.")
    if site.differentiable:
        raise Declined("The shader has no backward pass.")
    if site.wants_statistics and not compat_mps.shader_writes_statistics():
        raise Declined("The log-sum-exp is read, and this torch's shader does not return it.")
    rows, multiple = compat_mps.hint(example(FlexCall.of(site.anchor).block_size[0])), compat_mps.shader_query_block()
    if rows % multiple:
        raise Declined(f"The BlockMask has blocks of {rows} queries, and the shader needs a multiple of {multiple}.")
    # Where stock torch compiles such a call, it recompiles in the same way.
    if _dry_run(site).reads_dynamic_tensor and not (requested or compat_mps.shader_takes_symbolic_integers()):
        raise Declined("A mod reads a tensor of dynamic size, and the shader would be recompiled for each size.")


def _legal(site: Site, mod: Node, leading: list[torch.dtype], captures: tuple[Any, ...]) -> Legal:
    call = FlexCall.of(site.anchor)
    query, key, values = example((call.query, call.key, captures))
    with compat.faking(query.fake_mode):
        scalars = [query.new_zeros((), dtype=dtype) for dtype in (*leading, *[torch.int32] * 4)]
        traced = compat_mps.trace_decomposed(body_of(mod), [*scalars, *values])
    return legalise(traced, (*query.shape[:3], key.size(2)), values, Numbers(guarding=False))


def _tensors_read(legal: Legal, captures: tuple[Any, ...]) -> list[Any]:
    """The fake value behind each of the body's buffers."""
    values = ((example(captures[capture.position]), capture.form) for capture in legal.captures)
    return [value for value, form in values if isinstance(value, torch.Tensor) or form != Form.UNCHANGED]


def _dry_run(site: Site) -> _DryRun:
    if site.anchor in _dry_runs:
        return _dry_runs[site.anchor]
    call = FlexCall.of(site.anchor)
    statistics = sum(x is not None for x in (site.log2_sum_exp, site.log2_max))
    room = _METAL_BUFFERS - _FIXED_BUFFERS - len(call.block_lists) - statistics
    try:
        score = _legal(site, call.score_mod, [torch.float32], call.score_captures)
    except Declined as reason:
        raise Declined(f"The score_mod cannot run in the shader. {reason}") from reason
    buffers, rewrites = _tensors_read(score, call.score_captures), score.rewrites
    try:
        mask = _legal(site, call.mask_mod, [], call.mask_captures)
        mask_buffers = _tensors_read(mask, call.mask_captures)
        if len(buffers) + len(mask_buffers) > room:
            raise Declined("It reads too many tensors.")
        buffers, rewrites = buffers + mask_buffers, rewrites + mask.rewrites
        dynamic = False
    except Declined:
        room, rewrites = room - 1, (*rewrites, MASK_OUTSIDE)
        used = dense.axes_used(body_of(call.mask_mod))
        dynamic = any(axis.size.free_symbols for axis, on in zip(site.axes, used, strict=True) if on)
    if len(buffers) > room:
        raise Declined(f"The score_mod reads {len(buffers)} tensors, and Metal has buffers left for {room}.")
    dynamic |= any(size.free_symbols for x in buffers if isinstance(x, torch.Tensor) for size in shape_of(x))
    if shape_of(example(call.key))[0] != site.axes.batch.size:
        rewrites += ("expand_kv_batch",)
    _dry_runs[site.anchor] = _DryRun(rewrites, dynamic)
    return _dry_runs[site.anchor]


def rewrites(site: Site) -> list[str]:
    return [name for name in dict.fromkeys(_dry_run(site).rewrites) if name not in site.rewrites]


def emit(site: Site, emitter: Emitter) -> None:
    if MASK_OUTSIDE in _dry_run(site).rewrites:
        _move_mask_outside(site, emitter.builder)
    if site.result.dtype != torch.float32:
        _widen_score(body_of(FlexCall.of(site.anchor).score_mod))


def _widen_score(body: GraphModule) -> None:
    """Eager gives the mod a float32 score. Inductor traces it in Q's dtype, and would fold a fill of -1e9 to -inf."""
    placeholders = body.graph.find_nodes(op="placeholder")
    score = placeholders[0]
    with body.graph.inserting_after(placeholders[-1]):
        widened = body.graph.call_method("float", (score,))
    score.replace_all_uses_with(widened, delete_user_cb=lambda user: user is not widened)
    body.recompile()


def _move_mask_outside(site: Site, builder: Builder) -> None:
    call = FlexCall.of(site.anchor)
    table = dense.mask_table(site, builder)
    name = f"{site.anchor.name}_mask_lookup"
    builder.index.module.add_module(name, _lookup(dense.axes_used(body_of(call.mask_mod))))
    site.anchor.args = call._replace(blocks=(*call.blocks[:-1], builder.graph.get_attr(name)), mask_captures=(table,))[
        :
    ]


def _lookup(used: list[bool]) -> GraphModule:
    """The mask_mod that reads a [batch, head, query, key] table, whose unused axes have one entry."""
    graph = Graph()
    *indices, table = (graph.placeholder(name) for name in ("b", "h", "q", "k", "table"))
    zero = graph.call_function(torch.zeros_like, (indices[0],))
    index = [i if on else zero for i, on in zip(indices, used, strict=True)]
    graph.output(graph.call_function(torch.ops.aten.index.Tensor, (table, index)))
    return GraphModule({}, graph)


FLEX = ignoring_unread_statistics(
    Kernel(
        "flex",
        "torch's FlexAttention shader, with the mods rewritten for it.",
        check,
        emit,
        rewrites=rewrites,
        skips=skips_as_written,
    )
)
