"""SDPA on CUDA: without a mask where a flag says the same, and in the form that the fused kernels take."""

import operator
from dataclasses import replace

import sympy
import torch
import torch.nn.functional as F
from torch.fx import Node

from attnpass import compat
from attnpass.compat import cuda
from attnpass.errors import Declined
from attnpass.graph.nodes import example, shape_of
from attnpass.lowering import as_written, sdpa
from attnpass.lowering.cuda.limits import check_grid, takes_flash
from attnpass.lowering.kernel import Attended, Choice
from attnpass.masks import forms
from attnpass.masks.emit import Emitter
from attnpass.masks.scores import Mask
from attnpass.masks.terms import Term
from attnpass.plans.skipping import Skipping
from attnpass.site import Site

_ALIGNMENT = 16  # bytes


def flag(site: Site) -> str | None:
    """The name of the rewrite by which a flag stands for the whole mask."""
    reading, axes = site.problem.reading, site.axes
    if not reading.is_boolean or reading.bias is not None or reading.mask.is_empty or not site.problem.scale > 0:
        return None
    if reading.keep == forms.causal(axes):
        return "causal_flag"
    if reading.keep != forms.causal(axes, from_end=True) or not takes_flash(site):
        return None
    is_there = site.place.destination.is_preview or cuda.has_kernel(cuda.flash_op(), site.result.device)
    return "causal_from_end" if is_there and site.holds(sympy.Ge(axes.key.size, axes.query.size)) else None


def select(site: Site, requested: bool) -> Choice:
    problem, rewrite = site.problem, None if site.problem.unexpressed else flag(site)
    check_grid(site)
    if rewrite == "causal_from_end":
        return Choice(lambda emitter: _causal_from_end(site, emitter), Skipping.SOME, (rewrite,))
    if rewrite is not None:
        site = site.with_problem(mask=Mask(), causal=True)
    learned = [site.place.lifter.needs_gradient(x) for x in (problem.mask.bias, *(x.term for x in problem.operands))]
    if site.differentiable and learned[0] and not any(learned[1:]):
        raise Declined("Only the bias has a gradient, for which SDPA's fused kernel does not keep its statistics.")
    # Without flash, grouped heads may leave SDPA no fused kernel. Flash refuses `is_causal` with unequal lengths.
    is_square = site.axes.query.size == site.axes.key.size
    is_bare = site.problem.mask.is_empty or problem.reading.mask.is_empty
    shares_heads = problem.is_grouped and is_bare and (is_square or not site.problem.causal) and takes_flash(site)
    choice = sdpa.select(site, requested, sdpa.Dialect(_attend, shares_heads, works_in_base_2=True))
    return replace(choice, rewrites=(rewrite,)) if rewrite and not problem.causal else choice


def _causal_from_end(site: Site, emitter: Emitter) -> Attended:
    problem = site.problem
    operands = [aligned(emitter.whole(x.term, x.axes), emitter) for x in problem.operands]
    results = emitter.call(cuda.flash_op(), *operands, problem.dropout, True, scale=problem.scale)
    return Attended(emitter.call(operator.getitem, results, 0))


def aligned(node: Node, emitter: Emitter, any_strides: bool = False) -> Node:
    """The kernels load 16 bytes at a time along the last axis. Given another view, they raise or SDPA runs unfused."""
    value = example(node)
    steps = [value.storage_offset(), *([] if any_strides else value.stride()[:-1])]
    hints = (compat.size_hint(compat.size_expr(step), emitter.builder.fake_mode) for step in steps)
    if compat.size_expr(value.stride(-1)) == 1 and not any(hint * value.itemsize % _ALIGNMENT for hint in hints):
        return node
    return emitter.call("clone", node, memory_format=torch.contiguous_format)


def _with_whole_loads(node: Node, emitter: Emitter) -> Node:
    """Features of zero change no score."""
    size = shape_of(example(node))[-1]
    missing = -int(size) % (_ALIGNMENT // example(node).itemsize) if size.is_Integer else 0
    return aligned(emitter.call(F.pad, node, (0, missing)) if missing else node, emitter)


def _along_keys(mask: Node, keys: Term, emitter: Emitter) -> Node:
    """A mask cannot broadcast along the keys. SDPA itself aligns its strides, but not its start."""
    shape = (*shape_of(example(mask))[:-1], keys)
    return emitter.builder.shared(
        (_along_keys, mask, shape), lambda: aligned(emitter.builder.expand(mask, shape), emitter, any_strides=True)
    )


def _attend(site: Site, operands: list[Node], mask: Node | None, emitter: Emitter) -> Node:
    padded = [_with_whole_loads(x, emitter) for x in operands]
    out = sdpa.attend(site, padded, mask and _along_keys(mask, site.axes.key.size, emitter), emitter)
    size = shape_of(example(operands[2]))[-1]
    return out if shape_of(example(out))[-1] == size else emitter.call("narrow", out, 3, 0, size)


SDPA = replace(sdpa.SDPA, select=as_written.unless_improved(select))
