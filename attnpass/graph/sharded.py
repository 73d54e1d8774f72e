"""Runs SDPA on DTensors shard by shard, where that needs no communication, so that the finders see plain tensors."""

import torch
import torch.nn.functional as F
from torch.fx import Node

from attnpass import compat
from attnpass.graph.builder import Builder
from attnpass.graph.nodes import example, torch_name


def _arguments(node: Node) -> dict[str, Node]:
    return compat.named_arguments(torch.ops.aten.scaled_dot_product_attention.default, node.args, node.kwargs)


def is_sharded_by_head(node: Node) -> bool:
    """Whether the node is SDPA on DTensors that are all split alike and evenly, by batch or head."""
    if torch_name(node) != "scaled_dot_product_attention" or type(example(node)).__name__ != "DTensor":
        return False
    from torch.distributed.tensor import DTensor, Replicate, Shard

    call, out = example(_arguments(node)), example(node)
    tensors = [call[name] for name in ("query", "key", "value", "attn_mask") if call[name] is not None]
    if call["dropout_p"] or not all(isinstance(x, DTensor) and x.device_mesh == out.device_mesh for x in tensors):
        return False
    if any(x.dim() != 4 for x in tensors[:3]) or len(set(out.placements) - {Replicate()}) < _shards(out):
        return False
    for mesh_dim, placement in enumerate(out.placements):
        if placement not in (Replicate(), Shard(0), Shard(1)):
            return False
        for position, x in enumerate(tensors):
            dim = placement.dim - 4 if isinstance(placement, Shard) else None
            broadcast = dim is None or (position == 3 and (x.dim() < -dim or x.size(dim) == 1))
            # A replicated mask that learns would need its gradient summed over the shards.
            if broadcast and (x.placements[mesh_dim] != Replicate() or (dim is not None and x.requires_grad)):
                return False
            if not broadcast and (
                x.placements[mesh_dim] != Shard(x.dim() + dim) or x.size(dim) % out.device_mesh.size(mesh_dim)
            ):
                return False
    return True


def _shards(tensor: torch.Tensor) -> int:
    return sum(placement.is_shard() for placement in tensor.placements)  # type: ignore[attr-defined]


def localise(node: Node, builder: Builder) -> None:
    from torch.distributed.tensor import DTensor

    out = example(node)
    mesh, placements = out.device_mesh, out.placements

    def from_shard(shard: torch.Tensor) -> torch.Tensor:
        return DTensor.from_local(shard, mesh, placements, run_check=False)

    with builder.editing(node, out.to_local(), out.requires_grad):
        local = {x: builder.call("to_local", x) for x in node.all_input_nodes if isinstance(example(x), DTensor)}
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: local.get(x, x))
        whole = builder.call(from_shard, builder.call(F.scaled_dot_product_attention, *args, **kwargs))
    builder.replace(node, whole)
    builder.graph.erase_node(node)
