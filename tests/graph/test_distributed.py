"""Two gloo processes, each with its own masks, against one process that runs everything in eager."""

import copy
import os

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.harness import Compiled, assert_same, padding

WORLD, B, L, H, D = 2, 2, 72, 4, 8


class Attention(nn.Module):
    """`exchange` and `restore` are where sequence parallelism trades tokens for heads and back."""

    def __init__(self, fused=False):
        super().__init__()
        self.fused = fused
        self.q, self.k, self.v, self.out = (nn.Linear(H * D, H * D) for _ in range(4))
        self.exchange = self.restore = nn.Identity()

    def forward(self, x, mask):
        parts = [layer(x).unflatten(-1, (-1, D)) for layer in (self.q, self.k, self.v)]
        parts = self.exchange(torch.cat(parts, -1)).chunk(3, -1) if self.fused else map(self.exchange, parts)
        mixed = F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in parts), mask)
        return self.out(self.restore(mixed.transpose(1, 2)).flatten(2))


class AllToAll(nn.Module):
    def __init__(self, split, joined):
        super().__init__()
        self.split, self.joined = split, joined

    def forward(self, x):
        pieces = torch.stack(x.chunk(WORLD, self.split))
        return torch.cat(
            collectives.all_to_all_single_autograd(pieces, None, None, dist.group.WORLD).unbind(), self.joined
        )


def problem(**options):
    """The model, its inputs with a mask per entry and head, and eager's output. Its gradients are on the model."""
    torch.manual_seed(0)
    model, x = Attention(**options), torch.randn(B, L, H * D)
    mask = padding(60, 20, total=L)[:, None, None] & (torch.rand(B, H, L, L) < 0.5)
    twin, want = copy.deepcopy(model), model(x, mask)
    want.square().mean().backward()
    return model, twin, x, mask, want


def step(module, *inputs, model, want, summed=False):
    compiled = Compiled(module, fullgraph=False)
    got = compiled(*inputs)
    got.square().mean().backward()
    assert_same(got, want)
    for ours, eagers in zip(module.parameters(), model.parameters(), strict=True):
        grad = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
        if summed:
            dist.all_reduce(grad.div_(WORLD))
        torch.testing.assert_close(grad, eagers.grad, atol=1e-7, rtol=1e-4)
    assert compiled.site.kernel == "cpu_flash"


def data_parallel(rank, mesh, wrap=lambda module, _: nn.parallel.DistributedDataParallel(module)):
    model, twin, *tensors = problem()
    x, mask, want = (tensor.chunk(WORLD)[rank] for tensor in tensors)
    step(wrap(twin, mesh), x, mask, model=model, want=want)


def fully_sharded(rank, mesh):
    data_parallel(rank, mesh, lambda module, mesh: fully_shard(module, mesh=mesh))


def tensor_parallel(rank, mesh, local=True):
    model, twin, x, mask, want = problem()
    styles = {name: ColwiseParallel(use_local_output=local) for name in "qkv"} | {"out": RowwiseParallel()}
    mask = mask.chunk(WORLD, 1)[rank] if local else distribute_tensor(mask, mesh, [Shard(1)])
    step(parallelize_module(twin, mesh, styles), x, mask, model=model, want=want)


def tensor_parallel_on_dtensors(rank, mesh):
    # torch has no sharding rule for its fused CPU kernel, and searches for one at great length while tracing.
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        tensor_parallel(rank, mesh, local=False)


def dtensors_that_need_communication_are_left_alone(rank, mesh):
    x = torch.randn(B, H, L, D, generator=torch.Generator().manual_seed(0))
    q, kv = distribute_tensor(x, mesh, [Shard(1)]), distribute_tensor(x, mesh, [Replicate()])
    compiled = Compiled(lambda q, kv: F.scaled_dot_product_attention(q, kv, kv), strict=False, compiler="eager")
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        assert_same(compiled(q, kv).full_tensor(), F.scaled_dot_product_attention(x, x, x))
    assert compiled.site.kernel is None


def ulysses(rank, mesh, fused=False):
    model, twin, x, mask, want = problem(fused=fused)
    twin.exchange, twin.restore = AllToAll(2, 1), AllToAll(1, 2)
    x, mask, want = (tensor.chunk(WORLD, 1)[rank] for tensor in (x, mask, want))
    step(twin, x, mask, model=model, want=want, summed=True)


def ulysses_with_fused_qkv(rank, mesh):
    ulysses(rank, mesh, fused=True)


SCENARIOS = [data_parallel, fully_sharded, tensor_parallel, ulysses, ulysses_with_fused_qkv]
if torch.__version__ >= "2.13":  # on 2.11, eager itself cannot run SDPA on CPU DTensors that are split by head
    SCENARIOS += [tensor_parallel_on_dtensors, dtensors_that_need_communication_are_left_alone]


def worker(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=WORLD)
    mesh = init_device_mesh("cpu", (WORLD,))
    for scenario in SCENARIOS:
        torch.compiler.reset()
        scenario(rank, mesh)
        (folder / f"{scenario.__name__}.{rank}.passed").touch()
    dist.destroy_process_group()


def test_each_kind_of_parallelism_equals_one_process(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path,), nprocs=WORLD)
    assert len(list(tmp_path.glob("*.passed"))) == WORLD * len(SCENARIOS)
