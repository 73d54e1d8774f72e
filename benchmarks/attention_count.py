"""Counts the attention that a program runs. It shares nothing with the finders, so that it can check them."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_FUSED = ("_scaled_dot_product", "_native_multi_head_attention", "_transformer_encoder_layer_fwd")
_PRODUCTS, _LAYERS = ("mm", "bmm", "baddbmm"), ("addmm", "convolution", "embedding")
_MOST_HEADS = 16


def _tensors(values: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.layout == torch.strided]


class AttentionCount(TorchDispatchMode):
    """Fused calls, and softmaxes between two products of activations. Memory is marked with what it holds."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._fused, self._softmaxes = 0, set[object]()
        self._learned = weakref.WeakSet(x.untyped_storage() for x in model.parameters() if x.dim() == 2)
        # "scores", or an object that stands for the softmax which gave these weights
        self._marks: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()

    @property
    def total(self) -> int:
        return self._fused + len(self._softmaxes)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        inputs, outputs = _tensors(args), _tensors(result)
        if outputs and (mark := self._mark(op.overloadpacket.__name__, inputs, outputs[0])):
            self._marks.update({x.untyped_storage(): mark for x in outputs if x.is_floating_point()})
        return result

    def _mark(self, name: str, inputs: list[torch.Tensor], output: torch.Tensor) -> object:
        marked = {mark: x for x in inputs if (mark := self._marks.get(x.untyped_storage()))}
        weights = [mark for mark in marked if mark != "scores"]
        if name.startswith(_FUSED):
            self._fused += 1
            return None
        # A learned matrix on the left may hold queries.
        if name in _LAYERS or (name in _PRODUCTS and inputs[-1].untyped_storage() in self._learned):
            # Only a layer that mixes the heads leaves scores and weights what they are.
            is_small = output.size(1 if name == "convolution" else -1) <= _MOST_HEADS
            return next((mark for mark, x in marked.items() if is_small and x.numel() == output.numel()), None)
        if name in _PRODUCTS:
            self._softmaxes.update(weights)
            return None if weights else "scores"
        if name in ("_softmax", "_safe_softmax"):
            return object() if "scores" in marked else None
        is_normalised = name.startswith("native_") and "norm" in name
        return None if is_normalised else next(iter(weights or marked), None)
