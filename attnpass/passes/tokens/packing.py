"""Runs the ops of a stream on its live rows, which lie end to end as the tokens of one batch entry."""

import contextlib
import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from attnpass import compat
from attnpass.errors import Declined
from attnpass.graph.builder import Builder
from attnpass.graph.nodes import example, name_of, shape_of
from attnpass.masks.emit import Emitter
from attnpass.masks.lift import Lifter
from attnpass.passes.tokens import ops
from attnpass.passes.tokens.demand import Demands, uses_values
from attnpass.passes.tokens.hoisting import hoist
from attnpass.passes.tokens.layout import NO_TOKENS, Layout
from attnpass.passes.tokens.links import results_of
from attnpass.passes.tokens.rows import Demand, Grid, Rows
from attnpass.passes.tokens.streams import Streams

_ROWS_OF = "attnpass_rows_of"


def same_tokens(node: Node) -> Node:
    """One node for all the packed and unpacked copies of a tensor."""
    return node.meta.get(_ROWS_OF, node)


class _Listing(NamedTuple):
    rows: Node
    places: Node

    @property
    def count(self) -> sympy.Expr:
        return shape_of(example(self.rows))[0]


def chosen_nodes(streams: Streams, demands: Demands) -> dict[Node, Demand]:
    """The nodes to pack, in order. Views next to unpacked nodes stay, where the passes over a site look for them."""
    wanted = {x: demands.of.get(x) for x in streams.index.nodes if x in streams.tokenwise}
    moves = {x for x in wanted if (links := streams.links(x)) is None or links.only_moves}
    chosen: dict[Node, Demand] = {}
    for node, demand in wanted.items():
        if _is_part(node):
            if (whole := node.all_input_nodes[0]) in chosen:
                chosen[node] = chosen[whole]
        elif demand is not None and (node not in moves or any(x in chosen for x in streams.tokenwise[node])):
            chosen[node] = demand
    for node in reversed(list(chosen)):
        parts = [user for user in node.users if _is_part(user)]
        is_last = not any(user in chosen for x in parts or [node] for user in x.users)
        if node in moves and not _is_part(node) and is_last:
            for x in (node, *parts):
                chosen.pop(x, None)
    return chosen


def _is_part(node: Node) -> bool:
    """One result of a `split`, which has the rows of the whole."""
    return node.target is operator.getitem and isinstance(example(node.args[0]), tuple | list)


class Packer:
    def __init__(self, streams: Streams, chosen: Mapping[Node, Demand], lifter: Lifter) -> None:
        self._streams, self._chosen = streams, chosen
        self._builder = Builder(streams.index)
        self._emitter, self._call = Emitter(lifter, self._builder), self._builder.call
        self._fixed = {*chosen, *streams.inside}
        self._packed: dict[Node, Node] = {}
        self._swaps: list[tuple[Node, Node, Node]] = []  # (user, operand, its replacement)

    def run(self, zeroed: Mapping[Node, Rows], demands: Demands) -> dict[Node, Node]:
        """Returns, by anchor, which of a site's queries are read. If it raises, the graph computes what it did."""
        graph, streams, read = self._builder.graph, self._streams, {}
        before, output = set(graph.nodes), graph.output_node()
        outputs = {x.site.place.anchor: x.output for x in streams.attentions}
        try:
            for node in streams.index.nodes:
                if node in self._chosen:
                    self._pack(node)
                elif node in outputs and (demand := demands.of.get(outputs[node])) is not None:
                    read[node] = self._read_queries(node, outputs[node], demand)
            for result, rows in zeroed.items():
                self._zero_padding(result, rows, output)
        except BaseException:
            for node in reversed(graph.nodes):
                if node not in before:
                    graph.erase_node(node)
            raise
        for user, operand, replacement in self._swaps:
            user.replace_input_with(operand, replacement)
        for node in reversed(list(self._chosen)):
            graph.erase_node(node)
        return read

    @contextlib.contextmanager
    def _editing(self, anchor: Node, like: Node) -> Iterator[None]:
        with self._builder.editing(anchor, results_of(like)[0], self._streams.index.modes[anchor].records_gradients):
            yield

    def _listing(self, demand: Demand, grid: Grid) -> _Listing:
        builder = self._builder

        def listed() -> _Listing:
            hoist(demand.needs, builder.anchor, builder.index, self._fixed)
            results = self._call(ops.list_rows, demand.make(grid, self._emitter))
            compat.bind_new_sizes(results)
            listing = _Listing(*(self._call(operator.getitem, results, position) for position in range(2)))
            builder.shared(("size", listing.count), lambda: self._call("size", listing.rows, 0))
            return listing

        return builder.shared((demand, grid, builder.device), listed)

    def _pack(self, node: Node) -> None:
        layout, read = self._streams.layouts[node], self._streams.tokenwise[node]
        with self._editing(node, node):
            listing = self._listing(self._chosen[node], layout.grid)

            def operand(x: Node) -> Node:
                if not uses_values(node, x) or read.get(x, NO_TOKENS) == NO_TOKENS:
                    return self._outside(x, node)
                return self._operand(x, read[x], node, listing)

            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), operand)
            self._packed[node] = self._replayed(node, args, kwargs, listing)
            for user in (user for user in node.users if user not in self._chosen):
                self._swaps.append((user, node, self._outside(node, user)))

    def _replayed(self, node: Node, args: Any, kwargs: Any, listing: _Listing) -> Node:
        layout, links = self._streams.layouts[node], self._streams.links(node)
        shapes = [layout.packed(shape_of(x), listing.count) for x in results_of(node)]
        # These are the calls that name sizes.
        if links is not None and len(shapes) == 1 and (links.only_reshapes or links.names == {"expand"}):
            source = args[0] if args else kwargs["input"]
            if not links.names:
                return source
            moved = self._call("reshape" if links.only_reshapes else "expand", source, tuple(shapes[0]))
            return self._call("clone", moved) if "clone" in links.names else moved
        refusal = Declined(f"`{name_of(node)}` cannot run on a number of tokens that depends on data.")
        try:
            packed = self._call(node.target, *args, **kwargs)
        except Exception as error:
            raise refusal from error
        if [shape_of(x) for x in compat.tree_leaves(example(packed))] != shapes:
            raise refusal
        return packed

    def _outside(self, node: Node, user: Node) -> Node:
        """The tensor in its own shape, with zeros in the rows that were left out."""
        if node not in self._chosen:
            return node
        builder, value = self._builder, example(node)
        if not isinstance(value, torch.Tensor):
            raise Declined(f"The results of `{name_of(node)}` are not all used token by token.")

        def stand_in() -> Node:
            return builder.expand(self._call(torch.empty, (), dtype=value.dtype, device=value.device), shape_of(value))

        def unpacked() -> Node:
            layout = self._streams.layouts[node]
            listing = self._listing(self._chosen[node], layout.grid)
            rows = self._call(ops.take_rows, self._as_rows(node, listing), listing.places, listing.rows)
            return self._copy_of(node, builder.laid_out_like(self._from_rows(rows, layout, shape_of(value)), node))

        make = unpacked if uses_values(user, node) else stand_in
        return builder.shared((make.__name__, node, builder.differentiable), make)

    def _operand(self, node: Node, layout: Layout, user: Node, listing: _Listing) -> Node:
        """An operand of a packed node, with the same rows."""
        if self._chosen.get(node) == self._chosen[user]:
            return self._packed[node]
        if not isinstance(example(node), torch.Tensor):
            return self._packed.get(node, node)

        def gathered() -> Node:
            if node in self._chosen:
                theirs = self._listing(self._chosen[node], layout.grid)
                sources = self._call("index_select", theirs.places, 0, listing.rows)
                targets = self._call("index_select", listing.places, 0, theirs.rows)
                rows = self._call(ops.take_rows, self._as_rows(node, theirs), sources, targets)
                return self._from_rows(rows, layout, shape_of(example(node)), listing.count)
            dense, whole = self._with_all_runs(node, layout, user)
            rows = self._to_rows(dense, whole, shape_of(example(dense)))
            rows = self._call(ops.take_rows, rows, listing.rows, listing.places)
            return self._from_rows(rows, whole, shape_of(example(dense)), listing.count)

        key = "gathered", node, self._chosen[user], self._streams.layouts[user].grid, self._builder.differentiable
        whole_key = key if layout.grid == key[3] else (*key, self._streams.layouts[user])
        return self._copy_of(node, self._builder.shared(whole_key, gathered))

    def _copy_of(self, node: Node, copy: Node) -> Node:
        copy.meta[_ROWS_OF] = same_tokens(self._packed.get(node, node))
        return copy

    def _with_all_runs(self, node: Node, layout: Layout, user: Node) -> tuple[Node, Layout]:
        """An operand that is the same for all batch entries, or for all tokens, repeated as the user broadcasts it."""
        ours = self._streams.layouts[user]
        if layout.grid == ours.grid:
            return node, layout
        wanted, shape = shape_of(results_of(user)[0]), list(shape_of(example(node)))
        missing = len(wanted) - len(shape)
        shape[:0] = [sympy.S.One] * missing
        for run, theirs in zip(ours, layout, strict=True):
            if run is not None and (theirs is not None or shape[run.dim] != 1):
                if missing < 0 or theirs != run._replace(dim=run.dim - missing):
                    raise Declined(f"An operand of `{name_of(user)}` is shared between tokens in an unusual way.")
            elif run is not None:
                shape[run.dim] = wanted[run.dim]
        return self._builder.expand(node, shape), ours

    def _as_rows(self, node: Node, listing: _Listing) -> Node:
        return self._to_rows(self._packed[node], self._streams.layouts[node], shape_of(example(node)), listing.count)

    def _to_rows(self, node: Node, layout: Layout, shape: Any, count: sympy.Expr | None = None) -> Node:
        """As [row, ...]. `shape` is the unpacked one, and `count` the number of rows if the tensor is packed."""
        sizes, order, rows = _row_major(layout, shape, count)
        builder = self._builder
        return builder.reshape(builder.permute(builder.reshape(node, sizes), order), rows)

    def _from_rows(self, node: Node, layout: Layout, shape: Any, count: sympy.Expr | None = None) -> Node:
        sizes, order, _ = _row_major(layout, shape, count)
        builder = self._builder
        node = builder.permute(
            builder.reshape(node, [sizes[dim] for dim in order]), [order.index(x) for x in sorted(order)]
        )
        return builder.reshape(node, shape if count is None else layout.packed(shape, count))

    def _read_queries(self, anchor: Node, output: Node, demand: Demand) -> Node:
        grid = self._streams.layouts[output].grid
        with self._editing(anchor, output):
            places = self._listing(demand, grid).places
            return self._builder.shared(
                ("read", places), lambda: self._call(torch.ge, self._call("view", places, grid), 0)
            )

    def _zero_padding(self, result: Node, rows: Rows, output: Node) -> None:
        layout, shape = self._streams.layouts[result], shape_of(example(result))
        swap = next((x for x in self._swaps if x[:2] == (output, result)), None)
        value = result if swap is None else swap[2]
        with self._builder.editing(output, example(result), example(result).requires_grad):
            sizes, order, _ = _row_major(layout, shape, None)
            runs = sum(run is not None for run in layout)
            is_real = self._builder.expand(rows.make(self._emitter), layout.grid)
            is_real = self._builder.reshape(
                is_real, [*(sizes[dim] for dim in order[:runs]), *[1] * (len(order) - runs)]
            )
            is_real = self._builder.permute(is_real, [order.index(x) for x in sorted(order)])
            zeroed = self._call(torch.where, is_real, self._builder.reshape(value, sizes), 0)
            self._swaps = [x for x in self._swaps if x is not swap]
            self._swaps.append((output, result, self._builder.laid_out_like(zeroed, result)))


def _row_major(
    layout: Layout, shape: Any, count: sympy.Expr | None
) -> tuple[list[sympy.Expr], list[int], list[sympy.Expr]]:
    """The finer shape, the order that puts its rows first, and the shape with all rows in one dimension."""
    sizes, dims = layout.split(shape)
    if count is not None:
        sizes[dims[0]] = sympy.S.One
        sizes[dims[-1]] = count
    others = [dim for dim in range(len(sizes)) if dim not in dims]
    return sizes, [*dims, *others], [math.prod(sizes[dim] for dim in dims), *(sizes[dim] for dim in others)]
