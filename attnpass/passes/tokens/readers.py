"""The ops that read only some rows of a stream: masked pooling, picking positions, and a loss with ignored labels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from attnpass import compat
from attnpass.graph.nodes import argument, example, holds_floats, shape_of, torch_name, value_readers
from attnpass.masks import algebra, pointwise
from attnpass.masks.emit import Emitter
from attnpass.masks.lift import Lifter
from attnpass.masks.terms import Axis, axes_in, leaves_in
from attnpass.passes.tokens.layout import Layout
from attnpass.passes.tokens.links import results_of, tensor_operands
from attnpass.passes.tokens.rows import Rows, nodes_read_by
from attnpass.passes.tokens.streams import Streams

_PICKS = {"select", "slice", "index", "index_select", "gather", "view", "_unsafe_view", "squeeze", "unsqueeze", "alias"}
_READS_MEMORY = {"as_strided", "as_strided_", "as_strided_copy", "set_"}  # which can reach past a view
_LOSSES = {"cross_entropy": 4, "nll_loss": 4}  # with the position of ignore_index


def rows_read(node: Node, streams: Streams, lifter: Lifter) -> tuple[Node, Rows] | None:
    """A tensor of a stream, and the only rows of it that matter to the node."""
    if torch_name(node) in _LOSSES:
        return _labelled(node, streams)
    return _masked(node, streams, lifter) if node in streams.tokenwise else _picked(node, streams)


def _masked(node: Node, streams: Streams, lifter: Lifter) -> tuple[Node, Rows] | None:
    name, layout = torch_name(node), streams.layouts[node]
    if node.kwargs or any(run and run.size != shape_of(results_of(node)[0])[run.dim] for run in layout):
        return None
    # (tokens, mask, whether rows matter where the mask is set), by position
    roles = {"mul": [(0, 1, True), (1, 0, True)], "masked_fill": [(0, 1, False)]}.get(name, [])
    if name == "where" and len(node.args) == 3:
        roles = [(0, 1, True), (2, 1, False)] if node.op == "call_method" else [(1, 0, True), (2, 0, False)]
    for tokens, mask, when_set in ((node.args[a], node.args[b], c) for a, b, c in roles):
        if not isinstance(tokens, Node) or not isinstance(mask, Node) or tokens is mask or node.args.count(tokens) > 1:
            continue
        if streams.tokenwise[node].get(tokens) != layout or not results_of(mask) or example(mask).requires_grad:
            continue
        if not example(tokens).is_floating_point() or lifter.index.writers(mask):
            continue
        axes = [Axis(f"i{dim}", size) for dim, size in enumerate(shape_of(example(node)))]
        formula = lifter.read(mask, node)
        test = pointwise.cast(formula.at([axis.value for axis in axes]), formula.dtype, torch.bool)
        batch, token = (Axis("b", 1) if run is None else axes[run.dim] for run in layout)
        # A factor that is computed from the tokens themselves is no mask.
        sources = nodes_read_by([test], lifter)
        is_given = all(x.op == "placeholder" or not holds_floats(x) for x in sources)
        if token in axes_in(test) <= {batch, token} and leaves_in(test) and is_given:
            return tokens, Rows.where(test if when_set else algebra.negation(test), batch, token, lifter)
    return None


def _picked(node: Node, streams: Streams) -> tuple[Node, Rows] | None:
    tokens, *indices = tensor_operands(node) or [node]
    if tokens not in streams.layouts or (links := streams.links(node)) is None or not links.names <= _PICKS:
        return None
    if not isinstance(example(node), torch.Tensor) or any(example(x).is_floating_point() for x in indices):
        return None
    if any(torch_name(user) in _READS_MEMORY for alias in streams.index.aliases(node) for user in alias.users):
        return None
    kept, total = (math.prod(shape_of(example(x))) for x in (node, tokens))
    if compat.size_hint(total - 2 * kept, example(node).fake_mode) < 0:  # a shift, say, which leaves too little out
        return None
    layout = streams.layouts[tokens]

    def make(emitter: Emitter) -> Node:
        return _marked(_replayed([node], tokens, layout, emitter), layout, emitter)

    return tokens, Rows(node.name, _other_operands([node], tokens), make)


def _labelled(loss: Node, streams: Streams) -> tuple[Node, Rows] | None:
    """The logits may be shifted and reshaped on their way to the loss."""
    tokens, target = argument(loss, 0, "input"), argument(loss, 1, "target")
    if example(target).is_floating_point() or example(tokens).dim() < 2:
        return None
    chain: list[Node] = []
    while tokens not in streams.layouts:
        links, operands = streams.links(tokens), tensor_operands(tokens)
        if links is None or len(operands) != 1 or len(value_readers(tokens)) != 1 or streams.index.writers(tokens):
            return None
        if not links.only_moves and links.names != {"_to_copy"}:
            return None
        chain[:0] = [tokens] if links.only_moves and links.names else []
        tokens = operands[0]
    layout, ignored = streams.layouts[tokens], argument(loss, _LOSSES[torch_name(loss)], "ignore_index", -100)

    def make(emitter: Emitter) -> Node:
        numbers, counts = _replayed(chain, tokens, layout, emitter), emitter.call(torch.ne, target, ignored)
        return _marked(emitter.call(torch.where, emitter.call("unsqueeze", counts, 1), numbers, 0), layout, emitter)

    return tokens, Rows(loss.name, (target, *_other_operands(chain, tokens), *filter(_is_node, [ignored])), make)


def _is_node(value: object) -> bool:
    return isinstance(value, Node)


def _other_operands(chain: Sequence[Node], tokens: Node) -> tuple[Node, ...]:
    return tuple(x for node in chain for x in tensor_operands(node) if x is not tokens and x not in chain)


def _replayed(chain: Sequence[Node], tokens: Node, layout: Layout, emitter: Emitter) -> Node:
    """What the nodes give for a tensor that holds its own row numbers."""
    builder, shape = emitter.builder, shape_of(example(tokens))
    axes = tuple(Axis(f"i{dim}", size) for dim, size in enumerate(shape))
    batch, token = (0 if x is None else algebra.modulo(algebra.floor_div(axes[x.dim], x.step), x.size) for x in layout)
    numbers = emitter.whole(algebra.expanded(batch * layout.grid[1] + token), axes)
    for node in chain:
        given: dict[Node, Any] = {x: x for x in node.all_input_nodes} | {tensor_operands(node)[0]: numbers}
        given |= {x: compat.size_expr(example(x)) for x in given if isinstance(example(x), torch.SymInt)}
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), given.__getitem__)
        if node.target == "view":  # which the numbers' strides may not allow
            numbers = builder.reshape(numbers, shape_of(example(node)))
        else:
            numbers = builder.call(node.target, *args, **kwargs)
    return numbers


def _marked(numbers: Node, layout: Layout, emitter: Emitter) -> Node:
    call = emitter.call
    nothing = call(torch.zeros, math.prod(layout.grid), dtype=torch.bool, device=emitter.builder.device)
    return call("view", call("index_fill", nothing, 0, call("flatten", numbers), True), layout.grid)
