"""Opens the nodes in which torch.nn hides attention, so that the finders can see it."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from attnpass import compat
from attnpass.errors import Declined
from attnpass.graph import flash_calls, npu_calls
from attnpass.graph.builder import Builder
from attnpass.graph.checks import require_plain, require_replaceable
from attnpass.graph.nodes import example, shape_of

OPENED_FROM = "attnpass_opened_from"  # in node.meta: the spelling to report
_KEY_PADDING = 1  # a mask_type of the fused modules


def _native_multi_head(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, None]:
    """What torch._native_multi_head_attention computes: any non-zero entry hides its key, and an empty row is NaN."""
    if query is key is value:
        projected = F.linear(query, qkv_weight, qkv_bias).chunk(3, dim=-1)
    else:
        projected = tuple(map(F.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3)))
    q, k, v = (x.unflatten(-1, (heads, width // heads)).transpose(1, 2) for x in projected)
    scores = q @ k.transpose(-1, -2) * (width // heads) ** -0.5
    if mask is not None:
        hidden = mask[:, None, None, :] if mask_type == _KEY_PADDING and mask.dim() == 2 else mask
        scores = scores.masked_fill(hidden != 0, -torch.inf)
    return F.linear((scores.softmax(-1) @ v).transpose(1, 2).flatten(2), proj_weight, proj_bias), None


def _encoder_layer(src: Tensor, width: int, heads: int, *arguments: Any) -> Tensor:
    """What torch._transformer_encoder_layer_fwd computes."""
    projections, (use_gelu, norm_first, eps) = arguments[:4], arguments[4:7]
    norms, linears = (arguments[7:9], arguments[9:11]), (arguments[11:13], arguments[13:15])
    mask, mask_type = (*arguments[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _native_multi_head(x, x, x, width, heads, *projections, mask=mask, mask_type=mask_type)[0]  # type: ignore[misc]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *linears[0])), *linears[1])

    for layer, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            src = src + layer(F.layer_norm(src, (width,), weight, bias, eps))
        else:
            src = F.layer_norm(src + layer(src), (width,), weight, bias, eps)
    return src


MODULES: dict[Any, tuple[str, Callable[..., Any]]] = {
    F.multi_head_attention_forward: ("multi_head_attention", F.multi_head_attention_forward),
    compat.NATIVE_MULTI_HEAD: ("multi_head_attention", _native_multi_head),
    compat.ENCODER_LAYER: ("encoder_layer", _encoder_layer),
}


def closed_as(node: Node) -> tuple[str, Callable[..., Any]] | None:
    """The spelling and the code of a node that holds attention."""
    return MODULES.get(node.target) or flash_calls.closed_as(node) or npu_calls.closed_as(node)


def open_module(node: Node, builder: Builder, spelling: str, body: Callable[..., Any]) -> None:
    """Replace a node by the ops that it stands for."""
    tensors = [x for x in node.all_input_nodes if isinstance(example(x), Tensor)]
    require_plain([x for x in tensors if 0 not in shape_of(example(x))])  # an unused weight may be empty
    parts = list(node.users) if isinstance(example(node), tuple) else []
    if any(part.target is not operator.getitem or (part.args[1] != 0 and part.users) for part in parts):
        raise Declined("The attention weights or statistics are also used elsewhere, or returned.")
    results = [part for part in parts if part.args[1] == 0] if parts else [node]
    if not results:
        raise Declined("The output is not used.")
    require_replaceable(results[0], builder.index)
    inputs = tensors + [x for x in node.all_input_nodes if isinstance(example(x), torch.SymInt)]

    def run(*values: Any) -> Tensor:
        given = dict(zip(inputs, values, strict=True))
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: given.get(x, _settled(example(x))))
        result = body(*args, **kwargs)
        return result[0] if parts else result

    out = example(results[0])
    with builder.editing(node, out, out.requires_grad):
        with compat.faking(out.fake_mode), torch.set_grad_enabled(out.requires_grad):
            traced = compat.trace_before_autograd(run, example(inputs)).graph
        copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
        for inner in traced.nodes:
            args, kwargs = torch.fx.node.map_arg((inner.args, inner.kwargs), copies.__getitem__)
            if inner.op == "call_function":
                copies[inner] = builder.call(inner.target, *args, **kwargs)
                copies[inner].meta[OPENED_FROM] = spelling
            elif inner.op == "get_attr":
                raise Declined("The module's code holds a tensor constant.")
        opened = builder.laid_out_like(compat.tree_leaves(args)[0], results[0])
    for result in results:
        builder.replace(result, opened)
    for old in (*parts, node):
        builder.graph.erase_node(old)


def expose_flex_output(node: Node) -> None:
    """A site needs a node for its output, which Dynamo leaves out if only the log-sum-exp is used."""
    if all(user.target is operator.getitem and user.args[1] != 0 for user in node.users):
        with node.graph.inserting_after(node):
            node.graph.call_function(operator.getitem, (node, 0)).meta["example_value"] = example(node)[0]


def _settled(value: Any) -> Any:
    return float(value) if isinstance(value, torch.SymFloat) else value
