"""The kernels of each device, best first."""

from dataclasses import replace

from attnpass.lowering import cpu, cuda, mps, npu
from attnpass.lowering.as_written import FLEX
from attnpass.lowering.kernel import Kernel, Target
from attnpass.lowering.sdpa import SDPA
from attnpass.lowering.sliced import SLICED_SDPA
from attnpass.lowering.unfused import UNFUSED

# What any device can run. Slicing costs a host sync, so on an accelerator it waits to be asked for.
TORCH_KERNELS = (FLEX, SDPA, SLICED_SDPA, UNFUSED)
TARGETS = {
    target.name: target
    for target in (
        Target("cpu", (cpu.CPU_FLASH, SLICED_SDPA, FLEX, SDPA, UNFUSED)),
        cuda.TARGET,
        mps.TARGET,
        npu.TARGET,
    )
}
# What `attnpass.extension` adds, after the kernels of every target.
ADDED: dict[str, Kernel] = {}


def target_named(name: str) -> Target:
    target = TARGETS.get(name) or Target(name, TORCH_KERNELS)
    return replace(target, kernels=(*target.kernels, *ADDED.values()))


def kernel_names() -> set[str]:
    return {kernel.name for target in TARGETS.values() for kernel in target.kernels} | set(ADDED)
