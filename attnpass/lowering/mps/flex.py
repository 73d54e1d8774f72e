"""torch's FlexAttention shader. A dry run of the legaliser decides here what `hook` will do inside Inductor."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from attnpass import compat
from attnpass.compat import mps as compat_mps
from attnpass.errors import Declined
from attnpass.graph.builder import Builder
from attnpass.graph.flex import FlexCall, body_of
from attnpass.graph.nodes import example, shape_of
from attnpass.lowering import as_written
from attnpass.lowering.kernel import Choice, Kernel
from attnpass.lowering.mps.captures import Form, Numbers
from attnpass.lowering.mps.legalise import Legal, legalise
from attnpass.lowering.unfused import dense
from attnpass.masks.emit import Emitter
from attnpass.site import Site

_METAL_BUFFERS = 31
_FIXED_BUFFERS = 5  # the output, Q, K, V and the sizes
MASK_OUTSIDE = "mask_outside_shader"
_SAFE_UNDER_FAST_MATH = {"logical_not", "xor", "alpha", "negative_index", "expand_kv_batch", MASK_OUTSIDE}


@dataclass(frozen=True)
class _DryRun:
    rewrites: tuple[str, ...]
    reads_dynamic_tensor: bool


def select(site: Site, requested: bool) -> Choice:
    kept = as_written.flex_call(site)
    if not compat_mps.has_flex_lowering():
        raise Declined("FlexAttention on MPS needs torch 2.13.")
    if site.result.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise Declined(f"The shader does not take {site.result.dtype}.")
    if site.differentiable:
        raise Declined("The shader has no backward pass.")
    if site.problem.wants_statistics and not compat_mps.shader_writes_statistics():
        raise Declined("The log-sum-exp is read, and this torch's shader does not return it.")
    rows, multiple = (
        compat_mps.hint(example(FlexCall.of(site.place.anchor).block_size[0])),
        compat_mps.shader_query_block(),
    )
    if rows % multiple:
        raise Declined(f"The BlockMask has blocks of {rows} queries, and the shader needs a multiple of {multiple}.")
    dry_run, is_fast = _dry_run(site), compat_mps.uses_fast_math()
    compat.recompile_unless(lambda: compat_mps.uses_fast_math() == is_fast, "PYTORCH_MPS_FAST_MATH is unchanged")
    if is_fast and (fragile := [name for name in dry_run.rewrites if name not in _SAFE_UNDER_FAST_MATH]):
        raise Declined(
            f"PYTORCH_MPS_FAST_MATH is set, and the rewrite {fragile[0]} needs exact arithmetic, NaN and Inf."
        )
    # Where stock torch compiles such a call, it recompiles in the same way.
    if dry_run.reads_dynamic_tensor and not (requested or compat_mps.shader_takes_symbolic_integers()):
        raise Declined("A mod reads a tensor of dynamic size, and the shader would be recompiled for each size.")

    def emit(emitter: Emitter) -> None:
        if MASK_OUTSIDE in dry_run.rewrites:
            _move_mask_outside(site, emitter.builder)
        if site.result.dtype != torch.float32:
            _widen_score(body_of(FlexCall.of(site.place.anchor).score_mod))

    return replace(kept, emit=emit, rewrites=dry_run.rewrites)


def _legal(site: Site, mod: Node, leading: list[torch.dtype], captures: tuple[Any, ...]) -> Legal:
    call = FlexCall.of(site.place.anchor)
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
    call = FlexCall.of(site.place.anchor)
    statistics = sum(x is not None for x in (site.place.log2_sum_exp, site.place.log2_max))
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
    return _DryRun(rewrites, dynamic)


def _widen_score(body: GraphModule) -> None:
    """Eager gives the mod a float32 score. Inductor traces it in Q's dtype, and would fold a fill of -1e9 to -inf."""
    placeholders = body.graph.find_nodes(op="placeholder")
    score = placeholders[0]
    with body.graph.inserting_after(placeholders[-1]):
        widened = body.graph.call_method("float", (score,))
    score.replace_all_uses_with(widened, delete_user_cb=lambda user: user is not widened)
    body.recompile()


def _move_mask_outside(site: Site, builder: Builder) -> None:
    call = FlexCall.of(site.place.anchor)
    table = dense.mask_table(site, builder)
    name = f"{site.place.anchor.name}_mask_lookup"
    builder.index.module.add_module(name, _lookup(dense.axes_used(body_of(call.mask_mod))))
    blocks = (*call.blocks[:-1], builder.graph.get_attr(name))
    site.place.anchor.args = tuple(call._replace(blocks=blocks, mask_captures=(table,)))


def _lookup(used: list[bool]) -> GraphModule:
    """The mask_mod that reads a [batch, head, query, key] table, whose unused axes have one entry."""
    graph = Graph()
    *indices, table = (graph.placeholder(name) for name in ("b", "h", "q", "k", "table"))
    zero = graph.call_function(torch.zeros_like, (indices[0],))
    index = [i if on else zero for i, on in zip(indices, used, strict=True)]
    graph.output(graph.call_function(torch.ops.aten.index.Tensor, (table, index)))
    return GraphModule({}, graph)


FLEX = Kernel("flex", "torch's FlexAttention shader, with the mods rewritten for it.", select)
