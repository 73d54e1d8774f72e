"""Follows the token axis through a graph, from each site back to the embeddings and on to the results."""

import contextlib
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import sympy
from torch.fx import Node

from attnpass.graph.index import GraphIndex
from attnpass.graph.nodes import example, shape_of, value_readers
from attnpass.masks import forms
from attnpass.masks.lift import Origin
from attnpass.masks.terms import Axes, Load, axes_in, leaves_in
from attnpass.passes.tokens.layout import Layout, Mixes, Run
from attnpass.passes.tokens.links import LinkCache, Links, results_of, tensor_operands
from attnpass.site import Operand, Site


@dataclass(frozen=True)
class Attention:
    """A site as one op on tokens."""

    site: Site
    queries: frozenset[Node]
    keys: frozenset[Node]  # and values

    @property
    def output(self) -> Node:
        return self.site.place.output.node

    @property
    def nodes(self) -> frozenset[Node]:
        return self.site.place.consumed | {self.output}


class Streams:
    """A stream is the tensors that hold the same tokens. Each node in `layouts` belongs to one."""

    def __init__(self, sites: Sequence[Site], index: GraphIndex) -> None:
        self.index, self._links = index, LinkCache(index)
        self.layouts: dict[Node, Layout] = {}
        # The nodes that compute each row from the same row of their operands, and the layouts in which they read those.
        self.tokenwise: dict[Node, dict[Node, Layout]] = {}
        self._parents: dict[Node, Node] = {}
        self.attentions = [x for x in map(self._attention, map(_with_batch_first, sites)) if x is not None]
        self.inside = {node: x for x in self.attentions for node in x.nodes}
        nodes = [node for node in index.nodes if node not in self.inside and node.op.startswith("call")]
        # The second round reaches branches, such as a cache, that leave a stream before its first site.
        for node in [*reversed(nodes), *nodes] * 2:
            if node not in self.tokenwise:
                with contextlib.suppress(Mixes):
                    self._follow(node)

    def links(self, node: Node) -> Links | None:
        return self._links.of(node)

    def stream(self, node: Node) -> Node:
        """The same node for all tensors of a stream."""
        root = node
        while (parent := self._parents.get(root, root)) is not root:
            root = parent
        self._parents[node] = root
        return root

    def is_self_attention(self, attention: Attention) -> bool:
        return len({self.stream(x) for x in (attention.output, *attention.keys)}) == 1 and bool(attention.keys)

    def _join(self, a: Node, b: Node) -> None:
        self._parents[self.stream(a)] = self.stream(b)

    def _attention(self, site: Site) -> Attention | None:
        problem, lifter, output = site.problem, site.place.lifter, site.place.output
        if problem.unexpressed or problem.wants_statistics or 1 in (site.axes.query.size, site.axes.key.size):
            return None
        terms = [*problem.mask.terms, *filter(None, [problem.sinks])]
        in_mask = {getattr(lifter.origins[leaf], "node", None) for term in terms for leaf in leaves_in(term)}
        try:
            layout = _output_layout(site)
            found = [self._operand_layouts(x, site) for x in problem.operands]
        except Mixes:
            return None
        pairs = [(output.node, layout), *(pair for operand in found for pair in operand.items())]
        if any(dict(pairs)[node] != x or self.layouts.get(node, x) != x or node in in_mask for node, x in pairs):
            return None
        self.layouts.update(pairs)
        for node in found[0]:
            self._join(node, output.node)
        return Attention(site, frozenset(found[0]), frozenset(found[1] | found[2]))

    def _operand_layouts(self, operand: Operand, site: Site) -> dict[Node, Layout]:
        found: dict[Node, Layout] = {}
        batch, _, token, _ = operand.axes
        for load in operand.term.atoms(Load):
            origin, layout = site.place.lifter.origins[load.leaf], Layout.of_load(load, batch, token)
            if layout.grid == (batch.size, token.size):
                if not isinstance(origin, Origin) or not self._is_settled(origin.node):
                    raise Mixes
                if found.setdefault(origin.node, layout) != layout:
                    raise Mixes
            elif layout.token is not None:
                raise Mixes
        return found

    def _follow(self, node: Node) -> None:
        if node.target is operator.getitem and isinstance(example(whole := node.all_input_nodes[0]), tuple | list):
            if results_of(whole) and (layout := self.layouts.get(whole) or self.layouts.get(node)):
                self._record(node, layout, {whole: layout})
            return
        operands = tensor_operands(node)
        known = next((position for position, x in enumerate(operands) if x in self.layouts), None)
        if (node not in self.layouts and known is None) or (links := self.links(node)) is None:
            return
        layout = self.layouts.get(node) or links.result_layout(known or 0, self.layouts[operands[known or 0]])
        read = zip(operands, links.operand_layouts(layout, len(operands)), strict=True)
        self._record(node, layout, {x: theirs for x, theirs in read if theirs is not None})

    def _record(self, node: Node, layout: Layout, operands: dict[Node, Layout]) -> None:
        whole = {x: theirs for x, theirs in operands.items() if theirs.grid == layout.grid} | {node: layout}
        if not all(map(self._is_settled, (node, *operands))):
            return
        if any(self.layouts.get(x, theirs) != theirs for x, theirs in whole.items()):
            return
        self.layouts.update(whole)
        self.tokenwise[node] = operands
        for x in whole:
            self._join(x, node)

    def _is_settled(self, node: Node) -> bool:
        """Whether the tensor has one value for all its readers: any write to it is in a chain, as in `x += y`."""
        index = self.index
        if not (writers := index.writers(node)):
            return True
        before = [x for x in index.aliases(node) if index.position[x] < index.position[writers[-1]]]
        if index.is_input(node) or any(writer not in index.aliases(node) for writer in writers):
            return False
        return all(len(value_readers(x)) == 1 for x in before)


def _with_batch_first(site: Site) -> Site:
    """SDPA takes the sequences of a [batch, token, feature] tensor for heads. Their padding tells that they are not."""
    problem, (batch, head, query, key) = site.problem, site.axes
    if batch.size != 1 or problem.is_grouped or head not in axes_in(forms.key_padding(problem.mask.keep, site.axes)):
        return site
    q, k, v = (Operand(x.term, (x.axes[1], x.axes[0], x.axes[2], x.axes[3])) for x in problem.operands)
    return site.with_problem(axes=Axes(head, batch, query, key), query=q, key=k, value=v)


def _output_layout(site: Site) -> Layout:
    batch, head, query, _ = (axis.size for axis in site.axes)
    shape, output = (batch, head, query, site.problem.value.axes[3].size), site.place.output
    layout = Layout(None if batch == 1 else Run(0, sympy.S.One, batch), Run(2, sympy.S.One, query))
    if output.split:
        layout = layout.reshaped(shape, output.split)
        layout = Layout(*(run and run._replace(dim=output.order.index(run.dim)) for run in layout))
        shape = tuple(output.split[dim] for dim in output.order)
    return layout.reshaped(shape, shape_of(site.result))
