"""What goes around a kernel's call so that it gives eager's values: empty rows, and NaN in hidden keys.

Kernels disagree about a row without a visible key, so they get none. Such rows are opened, and put right afterwards.
"""

import math
import operator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from attnpass.graph import operators
from attnpass.lowering.backward import first_order_only
from attnpass.masks.emit import Emitter
from attnpass.masks.thresholds import SWALLOWING
from attnpass.site import Site


class Opened(NamedTuple):
    """A mask in which every row has a key. `seen`, [batch, head, query, 1], says which had one; None if all did."""

    keep: Node | None
    bias: Node | None
    seen: Node | None


def opened(keep: Node | None, bias: Node | None, site: Site, emitter: Emitter) -> Opened:
    call, reading = emitter.call, site.problem.reading
    bias_may_hide = bias is not None and not reading.has_tame_bias
    if not bias_may_hide and (keep is None or not reading.may_be_empty):
        return Opened(keep, bias, None)

    def make() -> Opened:
        visible = call(torch.ne, bias, -math.inf) if bias_may_hide else keep
        if bias_may_hide and keep is not None:
            visible = call(torch.logical_and, keep, visible)
        seen = call(torch.any, visible, -1, keepdim=True)
        shown = keep and call(torch.logical_or, keep, call(torch.logical_not, seen))
        return Opened(shown, bias and call(torch.where, seen, bias, 0.0), seen)

    return emitter.builder.shared((opened, keep, bias, bias_may_hide), make)


def lowered(added: Node, emitter: Emitter) -> tuple[Opened, Node]:
    """Opens a float mask for a kernel that works in base 2, which overflows on a row that is all finfo.min.

    Such a row loses its highest value. Eager rounds its scores away, so the second result says which rows keep theirs.
    """
    call = emitter.call

    def make() -> tuple[Opened, Node]:
        highest = call(torch.amax, added, -1, keepdim=True)
        seen, overflows = call(torch.ne, highest, -math.inf), call(torch.le, highest, SWALLOWING)
        shifted = call(torch.where, seen, call(torch.sub, added, highest), 0.0)
        return Opened(None, call(torch.where, overflows, shifted, added), seen), call(torch.logical_not, overflows)

    return emitter.builder.shared((lowered, added), make)


def restored(out: Node, seen: Node | None, site: Site, emitter: Emitter, averages: bool, zeroed: bool = False) -> Node:
    """`out` with eager's value in the rows that are not `seen`. With `zeroed` the kernel has put zeros there.

    With `averages` the fill is finite and swallows the scores, so those rows weigh all keys alike.
    """
    problem = site.problem
    has_sinks = problem.sinks is not None  # which take all the weight of an empty row
    row: Node | float = 0.0 if has_sinks or site.eager.empty_rows == "zero" else math.nan
    if seen is not None and averages and not has_sinks:
        operands = (emitter.whole(x.term, x.axes) for x in problem.operands)
        carries = site.differentiable and not problem.reading.overwrites
        row = emitter.call(_MEAN_ROW, *operands, problem.scale if carries else None, site.eager.merged_statistics)
    return out if seen is None or (zeroed and row == 0) else emitter.call(torch.where, seen, out, row)


def _per_head(tensor: Tensor, heads: int) -> Tensor:
    """A tensor over the heads of K and V, repeated for each head of Q."""
    group = heads // tensor.size(1)
    return tensor if group == 1 else tensor[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2)


def _mean_row(query: Tensor, key: Tensor, value: Tensor, scale: float | None, merged_statistics: bool) -> Tensor:
    heads, keys, mean = query.size(1), key.size(2), value.mean(-2, keepdim=True)
    row = _per_head(mean, heads)
    if scale is None:
        return row
    # An added fill swallows the scores but not their gradient, which is that of Q K^T (V - mean) * scale / keys.
    wide = torch.promote_types(query.dtype, torch.float32)
    centred = (value.to(wide) - mean.to(wide)).detach() * scale / keys
    carrier = query.to(wide) @ _per_head(key.to(wide).mT @ centred, heads) + row
    # Eager's fused CPU kernel gives each key the weight 1 in backward.
    carrier = first_order_only(carrier * keys if merged_statistics else carrier)
    return row.detach() + (carrier - carrier.detach()).nan_to_num(0).to(row.dtype)


def _without_bad_keys(key: Tensor, keep: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    in_use = keep.any(-2, keepdim=True).mT
    if in_use.size(1) > key.size(1):
        in_use = in_use.unflatten(1, (key.size(1), -1)).any(2)
    # An infinite key that some query sees need not give NaN, so it stays.
    bad = (key.isnan() | (key.isinf() & ~in_use)).any(-1, keepdim=True)
    # As a product, this reads the mask once for all heads.
    counts = torch.einsum("bhqk,bhkd->bhqd", keep.to(key.dtype), _per_head(bad, heads).to(key.dtype))
    return key.masked_fill(bad, 0), counts > 0


def without_bad_keys(key: Node, site: Site, emitter: Emitter) -> tuple[Node, Node | None]:
    """Overwriting hides a NaN in K and adding does not. Returns K without such rows, and the queries that see one."""
    reading = site.problem.reading
    if not reading.overwrites:
        return key, None
    results = emitter.call(_WITHOUT_BAD_KEYS, key, emitter.tensor(reading.keep, site.axes), site.axes.head.size)
    return emitter.call(operator.getitem, results, 0), emitter.call(operator.getitem, results, 1)


def poisoned(out: Node, sees_bad_key: Node | None, emitter: Emitter) -> Node:
    return out if sees_bad_key is None else emitter.call(torch.where, sees_bad_key, math.nan, out)


_MEAN_ROW = operators.composite(
    "mean_row(Tensor query, Tensor key, Tensor value, float? scale, bool merged_statistics) -> Tensor", _mean_row
)
_WITHOUT_BAD_KEYS = operators.composite(
    "without_bad_keys(Tensor key, Tensor keep, SymInt heads) -> (Tensor, Tensor)", _without_bad_keys
)
