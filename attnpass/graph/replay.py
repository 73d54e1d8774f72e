"""Runs just the part of a graph that gives some values, beside the real call and without a trace on it."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from attnpass import compat
from attnpass.graph.index import GraphIndex
from attnpass.graph.modes import Modes
from attnpass.graph.nodes import example, is_torch_call, name_of, submodule

_VMAP_SCOPES = ("lazy_load_decompositions", "_vmap_increment_nesting", "_vmap_decrement_nesting")
_OTHER_TRANSFORMS = ("_wrap_for_grad", "_unwrap_for_grad", "_make_dual", "_unpack_dual", "_autograd_grad")


@dataclass(frozen=True, eq=False)
class Watch:
    """`see` gets the values that `inputs` have just before the node `before` runs, or `refuse` gets a reason."""

    before: Node
    inputs: Any  # nodes, in any nesting
    see: Callable[[Any], None]
    refuse: Callable[[str], None]


@dataclass(frozen=True)
class _Call:
    """A node as it was, since later steps edit the graph."""

    node: Node
    function: Callable[..., Any]
    arguments: Any
    modes: Modes


class Replay:
    def __init__(self, index: GraphIndex, watches: Sequence[Watch]) -> None:
        self.watches = []
        writes = {node: _written_memory(node, index) for node in index.nodes}
        obstacles = _obstacles(index, writes, watches)
        for watch in watches:
            if watch in obstacles:
                watch.refuse(f"The mask depends on {obstacles[watch]}, which may not be safe to run twice.")
            else:
                self.watches.append(watch)
        needed = _needed(index, writes, self.watches, ())
        if any(name_of(node) == "_add_batch_dim" for node in needed):
            needed = _needed(index, writes, self.watches, [x for x in index.nodes if name_of(x) in _VMAP_SCOPES])
        written = {memory for node in needed for memory in writes[node]}
        placeholders = [node for node in index.nodes if node.op == "placeholder"]
        self.arity = len(placeholders)
        self.inputs = {position: node for position, node in enumerate(placeholders) if node in needed}
        self._copied = {x for x in needed if x.op in ("placeholder", "get_attr") and _memory(x, index) in written}
        steps: list[tuple[float, Watch | _Call]] = [(index.position[x.before] - 0.5, x) for x in self.watches]
        steps += [(index.position[x], _call(x, index)) for x in needed if x.op != "placeholder"]
        self._steps = [step for _, step in sorted(steps, key=operator.itemgetter(0))]
        self._last_use = {
            node: step
            for step in self._steps
            for node in _nodes(step.inputs if isinstance(step, Watch) else step.arguments)
        }
        values = (example(node) for node in needed)
        self._devices = {value.device for value in values if isinstance(value, torch.Tensor)}

    def refuse(self, reason: str) -> None:
        for watch in self.watches:
            watch.refuse(reason)

    def run(self, inputs: Mapping[int, Any]) -> None:
        """`inputs` are by position; only those in `self.inputs` are read. A failure goes to the watches."""
        waiting = list(self.watches)
        try:
            with torch.no_grad(), compat.unobserved(), _keeping_random_state(self._devices):
                values = {node: self._protected(node, inputs[position]) for position, node in self.inputs.items()}
                for step in self._steps:
                    given = step.inputs if isinstance(step, Watch) else step.arguments
                    arguments = torch.fx.node.map_arg(given, values.__getitem__)
                    for node in _nodes(given):
                        if self._last_use[node] is step:
                            del values[node]
                    if isinstance(step, Watch):
                        step.see(arguments)
                        waiting.remove(step)
                    else:
                        with step.modes.autocasting():
                            values[step.node] = self._protected(step.node, step.function(*arguments[0], **arguments[1]))
        except Exception as error:
            for watch in waiting:
                watch.refuse(f"Computing the mask failed ({type(error).__name__}: {error}).")

    def _protected(self, node: Node, value: Any) -> Any:
        return value.clone() if node in self._copied else value


def _nodes(nested: Any) -> set[Node]:
    found: set[Node] = set()
    torch.fx.node.map_arg(nested, found.add)
    return found


def _call(node: Node, index: GraphIndex) -> _Call:
    target: Any = node.target
    if node.op == "get_attr":
        attribute = operator.attrgetter(target)(index.module)
        return _Call(node, lambda: attribute, ((), {}), index.modes[node])

    def method(owner: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, target)(*args, **kwargs)

    return _Call(node, method if node.op == "call_method" else target, (node.args, node.kwargs), index.modes[node])


def _memory(node: Node, index: GraphIndex) -> Node | None:
    """The node that brought this tensor's memory into the graph."""
    return index.aliases(node)[0] if isinstance(example(node), torch.Tensor) else None


def _written_memory(node: Node, index: GraphIndex) -> set[Node]:
    bodies = list(filter(None, map(submodule, node.all_input_nodes)))
    # The index blames a subgraph for any write inside it, which would draw whole layers into the replay.
    if bodies and not any(map(_writes_its_inputs, bodies)):
        return set()
    return {memory for x in node.all_input_nodes if (memory := _memory(x, index)) and node in index.writers(x)}


def _writes_its_inputs(body: GraphModule) -> bool:
    index = GraphIndex(body)
    return any(memory.op == "placeholder" for node in index.nodes for memory in _written_memory(node, index))


def _needed(
    index: GraphIndex, writes: Mapping[Node, set[Node]], watches: Sequence[Watch], also: Sequence[Node]
) -> set[Node]:
    """What the watches read, directly or through memory that other nodes write."""
    watched: dict[Node, set[Node]] = {}
    for watch in watches:
        watched.setdefault(watch.before, set()).update(_nodes(watch.inputs))
    needed, read = set(also), set[Node | None]()
    for node in reversed(index.nodes):
        if not read.isdisjoint(writes[node]):
            needed.add(node)
        inputs = watched.get(node, set()).union(node.all_input_nodes if node in needed else ())
        needed |= inputs
        read.update(_memory(x, index) for x in inputs)
    return needed


def _obstacles(index: GraphIndex, writes: Mapping[Node, set[Node]], watches: Sequence[Watch]) -> dict[Watch, str]:
    """For each watch that has one, a call behind its inputs that must not be repeated."""
    behind: dict[Node | None, str] = {}
    in_memory: dict[Node | None, str] = {}
    found, waiting = {}, dict[Node, list[Watch]]()
    for watch in watches:
        waiting.setdefault(watch.before, []).append(watch)

    def first_behind(nodes: Sequence[Node]) -> str:
        return next(filter(None, (behind.get(x) or in_memory.get(_memory(x, index)) for x in nodes)), "")

    for node in index.nodes:
        for watch in waiting.get(node, ()):
            if obstacle := first_behind(sorted(_nodes(watch.inputs))):
                found[watch] = obstacle
        if obstacle := first_behind(node.all_input_nodes) or (
            "" if _is_repeatable(node) else name_of(node) or node.name
        ):
            behind[node] = obstacle
            in_memory.update(dict.fromkeys(writes[node], obstacle))
    return found


def _is_repeatable(node: Node) -> bool:
    """Whether the node does nothing but compute and write to its operands. Above all, it talks to no other rank."""
    value = example(node)
    if isinstance(value, torch.Tensor) and not isinstance(compat.untransformed(value), compat.FakeTensor):
        return node.op == "get_attr"
    if node.op != "call_function" or is_torch_call(node):
        return node.op != "call_module"
    if isinstance(node.target, compat.HigherOrderOperator):
        bodies = list(filter(None, map(submodule, node.all_input_nodes)))
        return bool(bodies) and all(_is_repeatable(inner) for body in bodies for inner in body.graph.nodes)
    if isinstance(node.target, compat.OpOverload | compat.OpOverloadPacket):
        alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
        return not compat.mutates(node.target) and (alone or str(node.target).startswith(("attnpass.", "prims.")))
    module = str(getattr(node.target, "__module__", ""))
    ours = module in ("math", "builtins") or (module.startswith("torch.") and "distributed" not in module)
    return ours and name_of(node) not in _OTHER_TRANSFORMS


@contextlib.contextmanager
def _keeping_random_state(devices: set[torch.device]) -> Iterator[None]:
    modules = {device: getattr(torch, device.type, None) for device in devices}
    states = [
        (x, device, x.get_rng_state(device)) for device, x in modules.items() if x and hasattr(x, "get_rng_state")
    ]
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for module, device, state in states:
            module.set_rng_state(state, device)
