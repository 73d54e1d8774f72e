"""Works out, from a graph's results backwards, which rows of each tensor matter."""

from collections.abc import Mapping

from torch.fx import Node

from attnpass.graph.nodes import holds_floats, reads_values, torch_name
from attnpass.masks.lift import Lifter
from attnpass.masks.terms import TRUE
from attnpass.passes.tokens import readers, rows
from attnpass.passes.tokens.rows import Demand, Rows
from attnpass.passes.tokens.streams import Attention, Streams


class Demands:
    """`zeroed` gives, for some results of the graph, the only rows that are to keep their values."""

    def __init__(self, streams: Streams, lifter: Lifter, zeroed: Mapping[Node, Rows]) -> None:
        self._streams, self._lifter = streams, lifter
        self.of: dict[Node, Demand | None] = {}  # None for all rows; missing if no row matters
        self.mixers: list[Node] = []  # which read all rows of a tensor in a stream
        self._skipped: set[Node] = set()
        for node in reversed(streams.index.nodes):
            if node.op == "output":
                for result in node.all_input_nodes:
                    self._add(result, Demand(frozenset([zeroed[result]])) if result in zeroed else None)
            elif (attention := streams.inside.get(node)) is not None:
                self._through_attention(node, attention)
            elif node not in self._skipped:
                self._through(node)

    def _add(self, node: Node, demand: Demand | None) -> None:
        earlier = self.of.get(node, Demand())
        self.of[node] = None if demand is None or earlier is None else earlier | demand
        for needed in demand.needs if demand is not None and demand != earlier else ():
            self.of[needed] = None

    def _through(self, node: Node) -> None:
        streams = self._streams
        operands = [x for x in node.all_input_nodes if uses_values(node, x)]
        read = streams.tokenwise.get(node)
        if read is not None and node not in self.of:
            return
        if read is not None and (demand := self.of[node]) is not None:
            for x in operands:
                self._add(x, demand if x in read and read[x].grid == streams.layouts[node].grid else None)
            return
        tokens, wanted = readers.rows_read(node, streams, self._lifter) or (None, None)
        if tokens is not None and wanted is not None:
            self._add(tokens, Demand(frozenset([wanted])))
            operands = self._beside(node, tokens)
            self.mixers = [x for x in self.mixers if node not in x.all_input_nodes]
        elif read is None and any(x in streams.layouts and holds_floats(x) for x in operands):
            self.mixers.append(node)
        for x in operands:
            self._add(x, None)

    def _beside(self, reader: Node, tokens: Node) -> list[Node]:
        """The other operands of a reader, and of the nodes through which it reads the tokens."""
        others, node = [], reader
        while tokens not in node.all_input_nodes:
            node, *rest = node.all_input_nodes
            others += rest
            self._skipped.add(node)
        return [*others, *(x for x in node.all_input_nodes if x is not tokens)]

    def _through_attention(self, node: Node, attention: Attention) -> None:
        wanted = self.of.get(attention.output)
        for x in node.all_input_nodes:
            if x in attention.queries:
                self._add(x, wanted)
            if x in attention.keys:
                self._add(x, self._keys_for(attention, wanted))
            if x not in attention.queries | attention.keys | attention.nodes and uses_values(node, x):
                self._add(x, None)

    def _keys_for(self, attention: Attention, queries: Demand | None) -> Demand | None:
        site = attention.site
        if (seen := rows.seen_keys(site)) is TRUE:
            return None
        keys, blind = Rows.where(seen, site.axes.batch, site.axes.key, self._lifter), rows.blind_queries(site, seen)
        if queries is not None and self._streams.is_self_attention(attention):
            # With the queries' rows in it, all layers have one set of rows.
            return queries | Demand(frozenset([keys]), frozenset(filter(None, [blind])))
        return Demand(frozenset([keys, *([] if blind is None else [rows.whole_sequences(blind)])]))


def uses_values(user: Node, node: Node) -> bool:
    """A stand-in with the right shape and dtype would not have the right strides."""
    return reads_values(user, node) or torch_name(user) in ("stride", "sym_stride", "is_contiguous")
