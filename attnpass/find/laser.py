"""Calls of mindiesd's laser attention, whose operands its wrapper has padded with zeros."""

import operator
from collections.abc import Sequence

import sympy
from torch.fx import Node

from attnpass import compat
from attnpass.errors import Declined
from attnpass.find.operands import HeadLayout
from attnpass.graph.checks import require_plain, require_replaceable
from attnpass.graph.nodes import argument, as_number, example, shape_of, torch_name
from attnpass.masks import algebra
from attnpass.masks.lift import Lifter
from attnpass.masks.terms import ZERO, Axis
from attnpass.site import Eager, Operand, Original, Output, Place, Problem, Site

_OUTPUT = 1  # after the softmax statistics
_TOKENS = 2  # the dimension, in BNSD
# Lengths are padded to a multiple of _PAD_STEP, and `pre_tokens` holds the number of padded keys or _NO_PADDING.
_PAD_STEP, _NO_PADDING = 256, 2**31 - 1


def find(node: Node, lifter: Lifter) -> Site | None:
    op = node.target
    if not isinstance(op, compat.OpOverload | compat.OpOverloadPacket) or str(op).split(".")[:2] != ["mindiesd", "la"]:
        return None
    call = compat.named_arguments(op if isinstance(op, compat.OpOverload) else op.default, node.args, node.kwargs)
    used = [user for user in node.users if user.users or user.target is not operator.getitem]
    if len(used) != 1 or used[0].target is not operator.getitem or used[0].args[1] != _OUTPUT:
        raise Declined("The call's results are not used in the usual way.")
    inputs = [call[name] for name in ("query", "key", "value")]
    require_plain([used[0], *inputs])
    require_replaceable(used[0], lifter.index)
    out, padding = example(used[0]), int(example(call["pre_tokens"]))
    if any(call[name] is not None for name in ("atten_mask", "alibi_mask", "drop_mask")) or call["keep_prob"] != 1:
        raise Declined("mindiesd does not document what laser attention does with a mask or with dropout.")
    if call["input_layout"] != "BNSD" or call["next_tokens"] != 1 or _PAD_STEP <= padding != _NO_PADDING or padding < 0:
        raise Declined("The layout or the window is not the one that mindiesd's own wrapper passes.")
    layout = HeadLayout(inputs, out, node, lifter)
    padded_keys = 0 if padding == _NO_PADDING else compat.size_expr(example(call["pre_tokens"]))
    tokens = Axis("k", sympy.expand(layout.axes.key.size - padded_keys))
    query, key, value = layout.operands
    keys_and_values = _shortened(key, tokens), _shortened(value, tokens)
    problem = Problem(
        layout.axes._replace(key=tokens), out.dtype, query, *keys_and_values, as_number(call["scale_value"])
    )
    original = Original("laser", padded_queries=_padded_tokens(call["query"]))
    return Site(problem, Eager(), Place(lifter, node, Output(used[0]), frozenset([node, *node.users]), original))


def _shortened(operand: Operand, tokens: Axis) -> Operand:
    batch, head, padded, feature = operand.axes
    return Operand(algebra.substitute(operand.term, {padded: tokens.value}), (batch, head, tokens, feature))


def _padded_tokens(node: Node) -> sympy.Expr:
    """How many rows of zeros the graph has appended."""
    if torch_name(node) == "contiguous":
        return _padded_tokens(argument(node, 0, "input"))
    parts: Sequence[Node] = argument(node, 0, "tensors") if torch_name(node) == "cat" else ()
    if len(parts) != 2 or torch_name(parts[1]) != "zeros":
        return ZERO
    along_tokens = argument(node, 1, "dim", 0) in (_TOKENS, _TOKENS - 4)
    return shape_of(example(parts[1]))[_TOKENS] if along_tokens else _padded_tokens(parts[0])
