"""A second call with the same shapes repeats the first one's launches."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from attnpass.lowering.cuda.flash import launch, planning, replay
from tests.harness import padding, qkv
from tests.lowering.cuda.runs import OnCuda


def padded(q, k, v, live):
    return F.scaled_dot_product_attention(q, k, v, live[:, None, None], enable_gqa=True)


def launches_in(compiled, *arguments):
    """How often the launches were worked out."""
    with (
        mock.patch.object(launch, "Launch", wraps=launch.Launch) as attention,
        mock.patch.object(planning, "make_plan", wraps=planning.make_plan) as plans,
    ):
        compiled.check(*arguments)
    return attention.call_count + plans.call_count


@pytest.mark.parametrize(("queries", "keys", "trains"), [(71, 71, True), (1, 1100, False)])
def test_new_values_are_replayed(queries, keys, trains):
    compiled, counts = OnCuda(padded, "gpu_flash"), []
    for live in (keys, 9):
        operands = qkv(queries, keys, heads=2, kv_heads=1, requires_grad=trains)
        counts.append(launches_in(compiled, *operands, padding(live, 40, total=keys)))
    assert counts[0] >= 2
    assert counts[1] == 0


def test_a_tensor_that_was_given_twice_may_be_two_later():
    q, k, v = qkv(37, heads=1, batch=1)
    OnCuda(lambda q, live: padded(q, q, q, live), "gpu_flash").check(q, padding(30, total=37))
    assert launches_in(OnCuda(padded, "gpu_flash"), q, k, v, padding(20, total=37)) == 0


def test_a_call_that_copies_an_operand_is_not_replayed():
    compiled = OnCuda(padded, "gpu_flash")
    counts = [launches_in(compiled, *qkv(38, heads=1, size=12), padding(38, 3, total=38)) for _ in range(2)]
    assert counts[1] == 1


def test_threads_that_record_at_once_leave_no_mode_behind():
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def record(entered, may_leave):
        def allocate(x):
            entered.set()
            may_leave.wait(10)
            return x.new_empty(1), x.new_empty(1)

        replay.replayed(allocate)(torch.ones(1))

    with ThreadPoolExecutor() as pool:
        first = pool.submit(record, first_in, second_in)
        first_in.wait(10)
        second = pool.submit(record, second_in, first_out)
        first.result()
        first_out.set()
        second.result()
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
