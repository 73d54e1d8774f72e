"""What callers do around a compiled function. Each gives the result and the gradients, as `with_gradients` does."""

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils.checkpoint import checkpoint

from tests.harness import with_gradients


def plain(function, inputs, eager):
    return with_gradients(function, *inputs)


def overwriting(function, positions):
    """Reuses the buffers of the arguments at `positions` between forward and backward."""

    def run(*args):
        result = function(*args)
        with torch.no_grad():
            for x in (args[position] for position in positions):
                x.copy_(x.flip(-1) * -2 if x.is_floating_point() else ~x if x.dtype == torch.bool else x.flip(-1) // 2)
        return result

    return run


def _runs(function, inputs):
    try:
        with_gradients(function, *inputs)
    except RuntimeError:
        return False
    return True


def reused_buffers(function, inputs, eager):
    """Overwrites every input that eager does not keep."""
    tensors = [position for position, x in enumerate(inputs) if isinstance(x, torch.Tensor)]
    free = [position for position in tensors if _runs(overwriting(eager, [position]), inputs)]
    return with_gradients(overwriting(function, free), *inputs)


def output_changed(function, inputs, eager):
    def changing(attend):
        return lambda *args: attend(*args).mul_(3).add_(1)

    return with_gradients(changing(function) if _runs(changing(eager), inputs) else function, *inputs)


def checkpointed(function, inputs, eager):
    return with_gradients(lambda *args: checkpoint(function, *args, use_reentrant=False), *inputs)


def hooked(function, inputs, eager):
    """Saved tensors are copied, as by offloading. The hook must see only real ones."""

    def pack(x):
        assert not isinstance(x, FakeTensor)
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).set_(
            x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride()
        )

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        return with_gradients(function, *inputs)


HABITS = [plain, plain, reused_buffers, reused_buffers, output_changed, checkpointed, hooked]
