"""Adds nodes to a graph, each with its fake value, and takes them out again if the edit fails."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import sympy
import torch
from torch.fx import Node

from attnpass import compat
from attnpass.errors import Declined
from attnpass.graph.index import GraphIndex
from attnpass.graph.nodes import example, is_plain, shape_of
from attnpass.graph.operators import SNAPSHOT

T = TypeVar("T")
_REPLACES = "attnpass_replaces"
_INHERITED_META = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")


class Builder:
    def __init__(self, index: GraphIndex) -> None:
        self.index = index
        self.graph = index.module.graph
        self._replacements: dict[Node, Node] = {}
        self._shared: dict[Hashable, Any] = {}
        self._snapshots: dict[Node, Node] = {}
        self.added: list[Node] = []  # by the current edit
        self._size_sources: dict[sympy.Expr, tuple[Node, int | None]] = {}
        for node in index.nodes:
            value = example(node)
            if isinstance(value, torch.SymInt) and not value.node.is_nested_int():
                self._size_sources.setdefault(compat.size_expr(value), (node, None))
            elif is_plain(value):
                for dim, size in enumerate(shape_of(value)):
                    self._size_sources.setdefault(size, (node, dim))

    @contextlib.contextmanager
    def editing(self, anchor: Node, like: torch.Tensor, differentiable: bool) -> Iterator[None]:
        """Add nodes just before `anchor`. Anchors must come in graph order, so that shared nodes precede their uses."""
        assert isinstance(like, compat.FakeTensor)
        self.anchor, self.device, self.differentiable = anchor, like.device, differentiable
        self.fake_mode = like.fake_mode
        self.added, shared_before = [], len(self._shared)
        try:
            with self.graph.inserting_before(anchor), self.index.modes[anchor].autocasting():
                yield
        except BaseException:
            for node in reversed(self.added):
                self.graph.erase_node(node)
            self._snapshots.clear()
            while len(self._shared) > shared_before:
                self._shared.popitem()
            raise

    def call(self, target: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Node:
        """Add a call of a function, or of a method given by name. Sizes may be sympy expressions."""
        args, kwargs = torch.fx.node.map_aggregate((args, kwargs), self._argument)
        values, keywords = example(args), example(kwargs)
        with compat.faking(self.fake_mode), torch.set_grad_enabled(self.differentiable):
            function = getattr(values[0], target) if isinstance(target, str) else functools.partial(target, *values[:1])
            value = function(*values[1:], **keywords)
        node = self.graph.create_node(
            "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
        )
        node.meta.update({key: self.anchor.meta[key] for key in _INHERITED_META if key in self.anchor.meta})
        node.meta["example_value"] = value
        self.added.append(node)
        return node

    @contextlib.contextmanager
    def without_autocast(self, unless: bool = False) -> Iterator[None]:
        """The nodes added inside run in the dtypes that they are given."""
        device = self.device.type
        if unless or self.index.modes[self.anchor].autocast_dtype(device) is None:
            yield
            return
        enter, leave = compat.autocast_switches()
        self.added.append(state := self.graph.call_function(enter, (device, None, False, None)))
        with torch.autocast(device, enabled=False):
            yield
        self.added.append(self.graph.call_function(leave, (state,)))

    def made(self, node: Node) -> bool:
        """Whether the node was added as a step of some edit, and does not stand for one of the graph's own."""
        return node not in self.index.position and _REPLACES not in node.meta

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, once per graph for each key."""
        if key not in self._shared:
            self._shared[key] = make()
        result: T = self._shared[key]
        return result

    def size(self, size: sympy.Expr) -> Node | int:
        return int(size) if size.is_Integer else self.shared(("size", size), lambda: self._compute_size(size))

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if example(node).dtype == dtype else self.call("to", node, dtype)

    def reshape(self, node: Node, shape: Sequence[sympy.Expr]) -> Node:
        return node if shape_of(example(node)) == tuple(shape) else self.call("reshape", node, tuple(shape))

    def expand(self, node: Node, shape: Sequence[sympy.Expr]) -> Node:
        return node if shape_of(example(node)) == tuple(shape) else self.call("expand", node, tuple(shape))

    def permute(self, node: Node, order: Sequence[int]) -> Node:
        return node if list(order) == sorted(order) else self.call("permute", node, tuple(order))

    def copy_before(self, node: Node, reader: Node, since: Node) -> Node:
        """A copy of the value that `node` has had `since` that node, made before `reader` runs."""
        index = self.index
        places = index.nodes[index.position[since] + 1 : index.position[reader] + 1]
        # Under no_grad the copy would cut the gradient.
        place = next((x for x in reversed(places) if index.modes[x].records_gradients), reader)

        def copy() -> Node:
            with self.graph.inserting_before(place):
                return self.call("clone", node)

        return self.shared(("copy", node, place), copy)

    def snapshot(self, node: Node, before: Node) -> Node:
        """A copy that stays one in compiled code. It keeps the order of the strides, and what is broadcast."""
        if node not in self._snapshots or self._snapshots[node] > before:
            value = example(node)
            with self.graph.inserting_before(before):
                if self.made(node) and node.target == "expand":
                    copy = self.expand(self.snapshot(node.all_input_nodes[0], before), shape_of(value))
                else:
                    # A gradient is due to each element, even if they all lie in one place.
                    broadcast = [dim for dim, n in enumerate(value.stride()) if compat.size_expr(n) == 0]
                    copy = node
                    for dim in [] if value.requires_grad else broadcast:
                        copy = self.call("narrow", copy, dim, 0, 1)
                    copy = self._copied_in_order(copy, value, functools.partial(self.call, SNAPSHOT))
                    copy = self.expand(copy, shape_of(value))
            self._snapshots[node] = copy
        return self._snapshots[node]

    def laid_out_like(self, node: Node, original: Node) -> Node:
        """`node` with the dtype and strides of `original`, on which later views rely."""
        wanted = example(original)
        node = self.reshape(self.cast(node, wanted.dtype), shape_of(wanted))
        strides = tuple(map(compat.size_expr, wanted.stride()))
        layout = zip(shape_of(wanted), strides, example(node).stride(), strict=True)
        if all(size == 1 or stride == compat.size_expr(ours) for size, stride, ours in layout):
            return node
        clone = functools.partial(self.call, "clone", memory_format=torch.contiguous_format)
        return self._copied_in_order(node, wanted, clone)

    def _copied_in_order(self, node: Node, like: torch.Tensor, copy: Callable[[Node], Node]) -> Node:
        """`copy` gives a contiguous tensor. The result has its strides in the order of those of `like`."""
        hints = [compat.size_hint(compat.size_expr(stride), self.fake_mode) for stride in like.stride()]
        order = sorted(range(like.dim()), key=lambda dim: -(hints[dim] or math.inf))
        return self.permute(copy(self.permute(node, order)), [order.index(dim) for dim in range(len(order))])

    def replace(self, original: Node, replacement: Node) -> None:
        original.replace_all_uses_with(replacement)
        replacement.meta["example_value"] = example(original)
        replacement.meta[_REPLACES] = original.name
        self._replacements[original] = replacement

    def _argument(self, value: Any) -> Any:
        if isinstance(value, sympy.Expr):
            return self.size(value)
        return self._replacements.get(value, value) if isinstance(value, Node) else value

    def _compute_size(self, size: sympy.Expr) -> Node:
        node, dim = self._size_sources.get(size, (None, None))
        if node is not None and self.index.position[node] >= self.index.position[self.anchor]:
            node = None
        if node is not None and dim is None:
            return node
        # Reading the size off an intermediate tensor would keep that tensor alive, so arithmetic comes first.
        if type(size) in compat.SIZE_OPERATORS and all(not x.is_Number or x.is_Integer for x in size.args):
            result: Node = functools.reduce(functools.partial(self.call, compat.SIZE_OPERATORS[type(size)]), size.args)
            return result
        if size.is_Pow and size.exp.is_Integer and size.exp > 1:
            return self.call(compat.SIZE_OPERATORS[sympy.Mul], size.base, size.base ** (size.exp - 1))
        if node is None:
            raise Declined(f"The size {size} is not available at this point of the graph.")
        return self.call("size", node, dim)
