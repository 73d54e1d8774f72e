"""Moves the nodes that say which rows are live ahead of the first op that needs to know."""

from collections.abc import Container, Iterable

from torch.fx import Node

from attnpass.errors import Declined
from attnpass.graph.index import GraphIndex
from attnpass.graph.nodes import holds_floats, is_torch_call, name_of, written_by

_RANDOM = {"rand", "dropout", "bernoulli", "multinomial", "binomial", "normal", "uniform", "gumbel", "poisson"}
_RANDOM |= {"rrelu", "exponential", "cauchy", "geometric", "standard_gamma", "dirichlet"}


def hoist(needed: Iterable[Node], anchor: Node, index: GraphIndex, fixed: Container[Node]) -> None:
    """No value changes, so nothing has to be undone if the pass gives up later. `fixed` nodes may not move."""
    late: set[Node] = set()
    pending, seen = list(needed), set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        pending += index.writers(node)
        if not node < anchor:
            late.add(node)
            pending += node.all_input_nodes
    for node in late:
        if node is anchor or node in fixed or not _may_move(node, anchor, late, index):
            raise Declined(f"Which tokens are live is not known in time: `{name_of(node)}` cannot run any earlier.")
    for node in sorted(late):
        anchor.prepend(node)


def _may_move(node: Node, anchor: Node, late: set[Node], index: GraphIndex) -> bool:
    if not is_torch_call(node) or any(word in name_of(node) for word in _RANDOM):
        return False
    if holds_floats(node) and index.modes[node] != index.modes[anchor]:
        return False
    # A write may not pass a reader that stays behind.
    readers = (user for x in written_by(node) for alias in index.aliases(x) for user in alias.users)
    return all(user in late or user < anchor or user > node for user in readers)
