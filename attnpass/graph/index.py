"""What the order of a graph's nodes implies: who writes to which memory, and where autocast is on."""

import bisect
import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

import torch
from torch.fx import GraphModule, Node

from attnpass import compat
from attnpass.graph.nodes import argument, example, submodule, written_by

Autocast = Mapping[str, torch.dtype | None]  # by device type; None where it is switched off


def _storage(node: Node) -> int | None:
    value = example(node)
    return compat.storage_key(value) if isinstance(value, torch.Tensor) else None


class GraphIndex:
    """A snapshot of one graph. Nodes added later have no position in it."""

    def __init__(self, module: GraphModule, autocast: Autocast | None = None) -> None:
        self.module = module
        self.is_root = autocast is None  # a subgraph starts in the state of the node that calls it
        self.nodes = list(module.graph.nodes)
        self.position = {node: position for position, node in enumerate(self.nodes)}
        self._aliases: dict[int | None, list[Node]] = defaultdict(list)
        self._writers: dict[int | None, list[Node]] = defaultdict(list)
        self._autocast: dict[Node, Autocast] = {}
        state: Autocast = autocast or {}
        for node in self.nodes:
            self._autocast[node] = state
            if node.target is compat.ENTER_AUTOCAST:
                device, dtype = argument(node, 0, "device_type"), argument(node, 1, "dtype")
                dtype = dtype or state.get(device) or torch.get_autocast_dtype(device)
                state = {**state, device: dtype if argument(node, 2, "enabled", True) else None}
            elif node.target is compat.EXIT_AUTOCAST:
                state = self._autocast.get(argument(node, 0, "mode"), autocast or {})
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

    def autocast_dtype(self, node: Node, device: str) -> torch.dtype | None:
        if device in self._autocast[node]:
            return self._autocast[node][device]
        on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        return torch.get_autocast_dtype(device) if on else None

    @contextlib.contextmanager
    def autocast_at(self, node: Node) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device, dtype in self._autocast[node].items():
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            yield

    def subgraphs(self) -> Iterator[tuple[Node, GraphModule, Autocast]]:
        """Each subgraph, with the node that calls it and the autocast state that it starts in."""
        seen = set()  # a region that is compiled once may be called many times
        for node in self.nodes:
            body = submodule(node)
            if body is not None and node.users and body not in seen:
                seen.add(body)
                caller = next(iter(node.users))
                yield caller, body, self._autocast[caller]

    def erase_unused(self, pure: Collection[Node]) -> None:
        """Erase the nodes of `pure` that nothing reads, directly or through memory that they write."""
        graph = self.module.graph
        read = {_storage(node) for node in graph.nodes if node.op in ("placeholder", "get_attr")}
        for node in reversed(graph.nodes):
            if node in pure and not node.users and not any(_storage(x) in read for x in written_by(node)):
                graph.erase_node(node)
            else:
                read.update(map(_storage, node.all_input_nodes))
