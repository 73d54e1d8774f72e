"""How a call reaches the kernel, which loops it takes, and how it is cut into tasks."""

import subprocess

from torch.nn.functional import scaled_dot_product_attention as sdpa

from attnpass import compat
from attnpass.lowering.cpu import build, ops
from tests.harness import check, qkv
from tests.lowering.cpu.test_processors import INCLUDES

PROBE = r"""
#include <iostream>
#include "shares.h"
using namespace attnpass;
int main() {
  for (Problem p{}; std::cin >> p.batches >> p.heads >> p.kv_heads >> p.queries >> p.keys;) {
    p.key_size = p.value_size = 32, p.threads = 4;
    std::cout << (p.takes_groups() ? "groups " : "panels ");
    std::cout << ForwardTasks(p)[0].heads << " " << forward_key_shares(p, 4) << "\n";
  }
}
"""
# (batch, heads, key heads, queries, keys): the loops, the heads of a task, and the shares of its keys
CALLS = {
    (8, 12, 12, 512, 512): "panels 1 1",
    (8, 12, 12, 512, 65): "panels 1 1",
    (8, 12, 12, 512, 64): "groups 2 1",
    (8, 32, 8, 1, 4096): "groups 4 1",
    (1, 8, 1, 1, 4096): "groups 8 4",
    (1, 8, 1, 1, 100): "groups 8 1",
    (512, 12, 12, 9, 9): "groups 12 1",
    (1, 12, 12, 9, 9): "groups 1 1",
}


def test_each_kind_of_call_takes_its_loops_and_tasks(tmp_path):
    flags = [flag for flag in build.compiler_flags() if flag != "-shared"]
    command = [*compat.cpp_compiler(), *flags, "-O0", *INCLUDES, "-xc++", "-", "-o", tmp_path / "probe"]
    subprocess.run(command, input=PROBE, text=True, check=True)
    sizes = " ".join(str(size) for call in CALLS for size in call)
    lines = subprocess.check_output([tmp_path / "probe"], input=sizes, text=True).splitlines()
    assert dict(zip(CALLS, lines, strict=True)) == CALLS


def test_operands_with_dimensions_of_one_reach_the_kernel_without_views():
    compiled = check(lambda *x: sdpa(*x), *qkv(1, 70, heads=1), expect="cpu_flash", compiler="eager")
    (call,) = (node for node in compiled.nodes() if node.target is ops.attend)
    assert [x.op for x in call.args[:3]] == ["placeholder"] * 3
