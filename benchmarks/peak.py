"""The float32 multiply-add peak of the cores that torch uses."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import torch

from attnpass import compat
from attnpass.lowering.cpu import build

# The empty asm statements keep the compiler from folding the loop or moving a sum out of its register.
PROBE = r"""
#include <chrono>
#include <cstdio>
#include "simd.h"
#ifdef __aarch64__
#define IN_REGISTER(x) asm volatile("" : "+w"(x))
#else
#define IN_REGISTER(x) asm volatile("" : "+v"(x))
#endif
int main() {
  using namespace attnpass;
  constexpr long kSums = 12, kSteps = 100000000;
  Vec x = splat(0.5f), y = splat(1e-3f), sums[kSums];
  ATTNPASS_UNROLL
  for (int i = 0; i < kSums; ++i) sums[i] = splat(i);
  const auto start = std::chrono::steady_clock::now();
  for (long step = 0; step < kSteps; ++step) {
    ATTNPASS_UNROLL
    for (int i = 0; i < kSums; ++i) {
      IN_REGISTER(x);
      Vec sum = sums[i] + x * y;
      IN_REGISTER(sum);
      sums[i] = sum;
    }
  }
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  std::printf("%f", 2e-9 * kLanes * kSums * kSteps / taken.count());
}
"""


@contextlib.contextmanager
def built(source):
    """A program that may include the kernel's headers."""
    with tempfile.TemporaryDirectory() as folder:
        program, flags = str(Path(folder) / "probe"), [flag for flag in build.compiler_flags() if flag != "-shared"]
        includes = [f"-I{build.SOURCES}", "-isystem", str(Path(torch.__file__).with_name("include"))]
        command = [*compat.cpp_compiler(), *flags, *includes, "-xc++", "-", "-o", program]
        subprocess.run(command, input=source, text=True, check=True)
        yield program


def peak_gflops():
    with built(PROBE) as program:

        def all_cores():
            runs = [subprocess.Popen([program], stdout=subprocess.PIPE) for _ in range(torch.get_num_threads())]
            return sum(float(run.communicate()[0]) for run in runs)

        return max(all_cores() for _ in range(5))
