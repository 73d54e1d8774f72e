"""Inside Inductor, after its decompositions: edits each flex_attention call into one that the MPS lowering takes."""

import warnings
from typing import Any

import torch
from torch.fx import Graph, Node

from attnpass import compat
from attnpass.compat import mps as compat_mps
from attnpass.errors import AttnpassWarning
from attnpass.graph.flex import FlexCall
from attnpass.graph.nodes import is_flex, submodule
from attnpass.lowering.mps.captures import LIMBS, Form, Numbers
from attnpass.lowering.mps.legalise import Legal, legalise

aten = torch.ops.aten
_STATISTICS = {1: "OUTPUT_LOGSUMEXP", 2: "OUTPUT_MAX"}  # by position among the results


def _fake(argument: Any) -> Any:
    return torch.fx.node.map_arg(argument, lambda node: node.meta["val"])


def legalise_flex_calls(graph: Graph) -> None:
    if not compat_mps.has_flex_lowering():
        return
    editor = _Editor(graph)
    for node in list(filter(is_flex, graph.nodes)):
        try:
            editor.edit(node)
        except Exception as reason:  # as in the pipeline: what stock torch compiles must still compile
            message = f"attnpass left a flex_attention mod to torch's Metal generator, which may get it wrong. {reason}"
            warnings.warn(message, AttnpassWarning, stacklevel=1)


class _Editor:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._shared: dict[str, Node] = {}  # layers with one mask split its integers into limbs once

    def edit(self, node: Node) -> None:
        call = FlexCall.of(node)
        query, key = _fake((call.query, call.key))
        self._fake_mode, self._device = query.fake_mode, query.device
        sizes = (*query.shape[:3], key.size(2))
        score, mask = (
            legalise(submodule(mod), sizes, _fake(captures), Numbers(guarding=True))  # type: ignore[arg-type]
            for mod, captures in ((call.score_mod, call.score_captures), (call.mask_mod, call.mask_captures))
        )
        read = {user.args[1] for user in node.users if user.users}
        with self.graph.inserting_before(node):
            node.args = call._replace(
                key=self._with_batch_of(call.query, call.key),
                value=self._with_batch_of(call.query, call.value),
                score_mod=self._install(call.score_mod, score),
                blocks=(*call.blocks[:-1], self._install(call.mask_mod, mask)),
                options={**call.options, **{name: False for n, name in _STATISTICS.items() if n not in read}},
                score_captures=self._captures(call.score_captures, score),
                mask_captures=self._captures(call.mask_captures, mask),
            )[:]
        for mod in {call.score_mod, call.mask_mod}:
            if not mod.users:
                self.graph.erase_node(mod)

    def _call(self, op: compat.OpOverload, *args: Any, **kwargs: Any) -> Node:
        key = repr((op, args, kwargs))
        if key not in self._shared:
            self._shared[key] = self.graph.call_function(op, args, kwargs)
            with compat.faking(self._fake_mode):
                self._shared[key].meta["val"] = op(*_fake(args), **kwargs)
        return self._shared[key]

    def _with_batch_of(self, query: Node, operand: Node) -> Node:
        """torch 2.13 does not broadcast K and V over the batch. A view with stride 0 does it for free."""
        batch = _fake(query).size(0)
        if compat.size_expr(_fake(operand).size(0)) != 1 or compat.size_expr(batch) == 1:
            return operand
        size = batch if isinstance(batch, int) else self._call(aten.sym_size.int, query, 0)
        return self._call(aten.expand.default, operand, [size, -1, -1, -1])

    def _install(self, mod: Node, legal: Legal) -> Node:
        module = self.graph.owning_module
        assert module is not None
        name = f"{mod.name}_legal{len(list(module.children()))}"
        module.add_module(name, legal.body)
        return self.graph.get_attr(name)

    def _captures(self, given: tuple[Any, ...], legal: Legal) -> tuple[Node, ...]:
        nodes = []
        for capture in legal.captures:
            node = given[capture.position]
            if capture.form & (Form.SMALL_TENSOR | Form.LARGE_TENSOR):
                dtype = torch.int32 if capture.form & Form.SMALL_TENSOR else torch.int64
                node = self._call(aten.full.default, [], node, dtype=dtype, device=self._device)
            nodes.append(self._call(LIMBS, node) if capture.form & Form.LIMBS else node)
        return tuple(nodes)
