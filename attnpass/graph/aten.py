"""Turns one Dynamo node into the ATen ops that it runs, which spares us its many Python spellings."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from attnpass import compat
from attnpass.errors import Declined
from attnpass.graph.nodes import example, is_torch_call, name_of

_QUERIES = ("prim.", "aten.sym_", "aten.is_")


@dataclass(frozen=True)
class Step:
    op: compat.OpOverload
    args: Sequence[Any]
    kwargs: dict[str, Any]
    out: torch.Tensor


@dataclass(frozen=True)
class Trace:
    inputs: dict[Node, torch.Tensor]  # the stand-in that the steps use for each tensor operand
    steps: list[Step]
    out: Any


class _Recorder(compat.TorchDispatchMode):
    def __init__(self, knows: Callable[[compat.OpOverload], bool]) -> None:
        super().__init__()
        self.knows = knows
        self.steps: list[Step] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if str(func).startswith(_QUERIES):
            return func(*args, **(kwargs or {}))
        # Refusing before the op runs keeps `item` and `nonzero` from creating new symbols.
        if not self.knows(func) or (func is torch.ops.aten.index.Tensor and any(map(_is_mask, args[1]))):
            raise Declined(f"{func} is not understood.")
        self.steps.append(Step(func, args, kwargs or {}, func(*args, **(kwargs or {}))))
        return self.steps[-1].out


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def trace(
    node: Node,
    fake_mode: compat.FakeTensorMode,
    knows: Callable[[compat.OpOverload], bool],
    dtypes: Mapping[Node, torch.dtype],
) -> Trace:
    """Run the node on fresh fake tensors, of `dtypes` where given. Under vmap they lack the mapped dimension."""
    if not is_torch_call(node):
        raise Declined(f"{name_of(node) or node.name} is not a torch op.")
    recorder = _Recorder(knows)
    try:
        with compat.faking(fake_mode), torch.no_grad():
            inputs = {
                x: _stand_in(example(x), dtypes.get(x))
                for x in node.all_input_nodes
                if isinstance(example(x), torch.Tensor)
            }
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: inputs.get(x, example(x)))
            with recorder:
                out = _run(node, args, kwargs)
    except Declined:
        raise
    except Exception as error:
        # Not every call can be repeated outside its program. Such a node is opaque, which is always right.
        raise Declined(f"{name_of(node)} could not be examined: {error}") from error
    return Trace(inputs, recorder.steps, out)


def _stand_in(like: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    dtype = dtype or like.dtype
    if compat.is_transformed(like):
        return torch.empty(like.shape, dtype=dtype, device=like.device)
    return torch.empty_strided(like.shape, like.stride(), dtype=dtype, device=like.device)


def _run(node: Node, args: Any, kwargs: Any) -> Any:
    if node.target is operator.getitem:
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        # Python indexing reads the value of a 0-d tensor.
        if indices and all(isinstance(index, torch.Tensor) for index in indices):
            return torch.ops.aten.index.Tensor(args[0], list(indices))
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)
