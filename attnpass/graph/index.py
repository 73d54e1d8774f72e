"""What the order of a graph's nodes implies: who writes to which memory, and in which modes each node runs."""

import bisect
from collections import defaultdict
from collections.abc import Collection, Iterator

import torch
from torch.fx import GraphModule, Node

from attnpass import compat
from attnpass.graph.modes import Modes, modes_along
from attnpass.graph.nodes import example, name_of, submodule, written_by


def _storage(node: Node) -> int | None:
    value = example(node)
    return compat.storage_key(value) if isinstance(value, torch.Tensor) else None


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
            self._aliases[_storage(node)].append(node)
            for storage in {_storage(written) for written in written_by(node)} - {None}:
                self._writers[storage].append(node)

    def aliases(self, node: Node) -> list[Node]:
        """The nodes that share this tensor's memory, starting with the one that brought it into the graph."""
        return self._aliases[_storage(node)]

    def writers(self, node: Node) -> list[Node]:
        return self._writers.get(_storage(node), [])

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
        read = {_storage(node) for node in graph.nodes if node.op in ("placeholder", "get_attr")}
        for node in reversed(graph.nodes):
            if node in pure and not node.users and not any(_storage(x) in read for x in written_by(node)):
                graph.erase_node(node)
            else:
                read.update(map(_storage, node.all_input_nodes))
