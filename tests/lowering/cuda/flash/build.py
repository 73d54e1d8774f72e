"""Compiles gpu_flash for a GPU that is not there: python -m tests.lowering.cuda.flash.build 90 [VARIANT ...]

It prints a line of JSON for each kernel, with its registers, spilled bytes and shared memory. Nothing runs.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from attnpass.lowering.cuda.flash import trials
from attnpass.lowering.cuda.flash.variant import Bias, Variant
from attnpass.lowering.cuda.flash.verdict import Tuning
from attnpass.lowering.planned import Flag

SHARED_MEMORY = {80: 163 << 10, 90: 227 << 10, 100: 227 << 10}  # for one block
HAND_WRITTEN = int(Flag.HIDDEN_ADDS_SCORE | Flag.HIDDEN_ADDS_BIAS | Flag.EMPTY_IS_NAN | Flag.WIDE_OUTPUT)
COMMON = {"64": Variant(torch.bfloat16, 64, 64), "128": Variant(torch.bfloat16, 128, 128)}
VARIANTS = COMMON | {
    "everything": Variant(
        torch.bfloat16, 128, 128, HAND_WRITTEN | Flag.BFLOAT16_SCORES.value, int(Bias.DENSE), torch.float32, *[True] * 4
    ),
    "256": Variant(torch.float16, 256, 256, caps=True),
    "72 with a key bias": Variant(torch.float16, 72, 72, 0, int(Bias.BY_KEY), torch.float16),
    "relative bias": Variant(torch.bfloat16, 64, 64, int(Flag.BIAS_BY_DISTANCE), int(Bias.BY_DISTANCE), torch.bfloat16),
    "unequal sizes": Variant(torch.float32, 128, 16),
    "float32": Variant(torch.float32, 64, 64),
    "tf32": Variant(torch.float32, 256, 256, int(Flag.TF32)),
}


def pretend_gpu(architecture, report):
    """From here on a launch only compiles, and hands each new kernel to `report`."""

    class Driver:
        get_current_device = get_current_stream = staticmethod(lambda *_: 0)
        get_current_target = staticmethod(lambda: GPUTarget("cuda", architecture, 32))

    seen, run = set(), triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            report(kernel)

    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = compile_only


def usage(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        text, code = (subprocess.check_output([tool, flag, file.name], text=True) for flag in ("-res-usage", "-sass"))
    registers, spilled = (int(re.search(rf"{name}:(\d+)", text)[1]) for name in ("REG", "STACK"))
    figures = {"registers": registers, "spilled": spilled, "shared": kernel.metadata.shared}
    return {"kernel": kernel.name, **figures, "lost": lost_descriptors(code)}


def lost_descriptors(code):
    """How many of sm_90's matrix products get a descriptor that ptxas has worked out from an unrelated register.

    The upper half of a descriptor is a constant, which the code may copy, add a carry to, or park in another register.
    """
    sound, lost = {"URZ"}, 0
    for operation, operands in re.findall(r"\*/ +(?:@\S+ )?(\S+) ([^;]*);", code):
        if found := re.search(r"gdesc\[UR(\d+)", operands):
            lost += f"UR{int(found[1]) + 3}" not in sound
        elif target := re.match(r"UR(\d+)", operands):
            upper = int(".64" in operation)
            sources = {f"UR{int(x) + upper}" for x in re.findall(r"UR(\d+)", operands)[1:]}
            is_sound = operation == "R2UR" or (operation.startswith(("UMOV", "UIADD3")) and sources <= sound)
            is_sound |= ", 0x3c," in operands and bool(sources & sound)  # a swap, by three exclusive ors
            (sound.add if is_sound else sound.discard)(f"UR{int(target[1]) + upper}")
    return lost


def main(architecture, names):
    pretend_gpu(architecture, lambda kernel: print(json.dumps({"variant": name, **usage(kernel)}), flush=True))
    for name in names:
        # Other lengths, masks and groups must not compile anything again.
        for queries, keys, dense, group in (
            (256, 256, False, 1),
            (333, 801, True, 2),
            (1 + (VARIANTS[name].bias == Bias.DENSE), 64, False, 1),
            (5, 1999, True, 2),
        ):
            trial = trials.hard_case(VARIANTS[name], True, torch.device("cpu"), queries, keys, dense, group)
            trial.ours(Tuning.default(VARIANTS[name]).tilings, trial.plan())


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or VARIANTS)
