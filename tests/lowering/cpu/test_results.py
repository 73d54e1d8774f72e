"""Large results take their memory from the few blocks that earlier ones gave back."""

import copy
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from attnpass.graph.operators import SNAPSHOT
from attnpass.lowering.cpu import build, ops

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems use torch's allocator")
MIB = 1 << 20


@pytest.fixture(autouse=True)
def _native_library():
    build.load()


def result(mib, value=1.0):
    """An output that holds `value` throughout."""
    q, v = torch.zeros(1, 1, 1, 8).expand(1, 1, mib * MIB // 1024, 8), torch.full((1, 1, 1, 256), value)
    return ops.attend(q, q[:, :, :1], v, None, None, None, None, 1.0, 0.0, None, 0.0, 0)[0]


def mapped_mib():
    return int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE") / MIB


def test_a_freed_block_serves_the_next_result_of_about_its_size():
    address = result(70).data_ptr()
    assert result(3).data_ptr() != address
    assert result(65).data_ptr() == address
    assert SNAPSHOT(torch.ones(1).expand(70 * MIB // 4)).data_ptr() == address


def test_a_result_that_is_still_held_keeps_its_values():
    view = result(4, 2.0)[0, 0, 5]
    others = [result(4, 3.0) for _ in range(12)]
    assert view.eq(2).all()
    assert len({x.data_ptr() for x in others}) == 12


def test_at_most_eight_blocks_and_512_mib_are_kept():
    def hold_and_free(count, mib):
        return len([SNAPSHOT(torch.ones(1).expand(mib * MIB // 4)) for _ in range(count)])

    hold_and_free(8, 2)
    before = mapped_mib()
    hold_and_free(30, 10)
    assert mapped_mib() - before < 120
    hold_and_free(5, 200)
    assert mapped_mib() - before < 512


def test_the_system_may_take_back_all_but_the_newest_64_mib():
    def offered_mib():
        return int(re.search(r"LazyFree: *(\d+)", Path("/proc/self/smaps_rollup").read_text())[1]) / 1024

    for mib, low, high in ((6, 0, 1), (30, 150, 190)):
        held = [SNAPSHOT(torch.ones(1).expand(mib * MIB // 4)) for _ in range(8)]
        before = offered_mib()
        held.clear()
        assert offered_mib() - before <= high
        assert offered_mib() >= low


def test_threads_never_share_a_block():
    def stays_intact(value):
        return all(result(2 + turn % 2, float(value)).eq(value).all() for turn in range(40))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(stays_intact, range(4)))


def test_a_result_is_an_ordinary_tensor():
    out = result(4, 2.0)
    lazy, deep = torch._lazy_clone(out), copy.deepcopy(out)
    out.add_(1)
    assert lazy.add_(2).eq(4).all()
    assert deep.eq(2).all()
    assert out.resize_(3 * MIB)[:MIB].eq(3).all()
    assert result(4, 5.0).share_memory_().eq(5).all()


def test_the_profiler_sees_the_memory():
    with torch.profiler.profile(profile_memory=True) as profile:
        out = result(6)
    assert max(event.cpu_memory_usage for event in profile.events()) >= out.nbytes
