"""What the order of a graph's nodes implies: who writes to which memory, and in which modes each node runs."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator

from torch.fx import GraphModule, Node

from attnpass import compat
from attnpass.graph.modes import Modes, modes_along
from attnpass.graph.nodes import may_pass_through, name_of, storage_of, submodule, written_by


class GraphIndex:
    """A snapshot of one graph. Nodes added later have no position in it."""

    def __init__(self, module: GraphModule, callers_modes: Modes | None = None) -> None:
        self.module = module
        self.is_root = callers_modes is None
        self.nodes = list(module.graph.nodes)
        self.position = {node: position for position, node in enumerate(self.nodes)}
        self.modes = modes_along(self.nodes, callers_modes or Modes.now())
        self._aliases: dict[int | None, list[Node]] = defaultdict(list)
        self._writers: dict[int | None, list[Node]] = defaultdict(list)
        for node in self.nodes:
            self._aliases[storage_of(node)].append(node)
            for storage in {storage_of(written) for written in written_by(node)} - {None}:
                self._writers[storage].append(node)

    def aliases(self, node: Node) -> list[Node]:
        """The nodes that share this tensor's memory, starting with the one that brought it into the graph."""
        return self._aliases[storage_of(node)]

    def writers(self, node: Node) -> list[Node]:
        return self._writers.get(storage_of(node), [])

    def writers_around(self, node: Node, reader: Node) -> tuple[Node | None, Node | None]:
        """The last write to `node` before `reader` runs, and the first one from then on."""
        writers = self.writers(node)
        split = bisect.bisect_left(writers, self.position[reader], key=self.position.__getitem__)
        return writers[split - 1] if split else None, writers[split] if split < len(writers) else None

    def reshapers(self, node: Node) -> list[Node]:
        """Writers such as `unsqueeze_`. Dynamo records the shape after them for the nodes before them too."""
        return [writer for writer in self.writers(node) if compat.reshapes_in_place(name_of(writer))]

    def is_input(self, node: Node) -> bool:
        """Whether the tensor, which may have been added later, lies in the memory of one of the graph's inputs."""
        return any(alias.op == "placeholder" for alias in self.aliases(node)[:1])

    def is_reachable(self, node: Node) -> bool:
        """Whether the graph's caller holds the tensor's memory, as an input or an output, once it is compiled."""
        return storage_of(node) in self._reachable

    @functools.cached_property
    def _reachable(self) -> set[int | None]:
        ends = [*(x for x in self.nodes if x.op in ("placeholder", "get_attr")), *self.nodes[-1].all_input_nodes]
        reachable = set(map(storage_of, ends)) - {None}
        copies = [(storage_of(x), storage_of(source)) for x in self.nodes if (source := may_pass_through(x))]
        for pair in [*reversed(copies), *copies]:
            if not reachable.isdisjoint(pair):
                reachable.update(pair)
        return reachable

    def subgraphs(self) -> Iterator[tuple[Node, GraphModule, Modes]]:
        """Each subgraph, with the node that calls it and the modes that it starts in."""
        seen = set()  # a region that is compiled once may be called many times
        for node in self.nodes:
            body = submodule(node)
            if body is not None and node.users and body not in seen:
                seen.add(body)
                caller = next(iter(node.users))
                yield caller, body, self.modes[caller]

    def erase_unused(self, pure: Collection[Node]) -> None:
        """Erase the nodes of `pure` that nothing reads, directly or through memory that they write."""
        graph = self.module.graph
        read = {storage_of(node) for node in graph.nodes if node.op in ("placeholder", "get_attr")}
        for node in reversed(graph.nodes):
            if node in pure and not node.users and not any(storage_of(x) in read for x in written_by(node)):
                graph.erase_node(node)
            else:
                read.update(map(storage_of, node.all_input_nodes))
