import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves

from tests.harness import Compiled, assert_same, qkv
from tests.support.traps import CASES

LEFT_ALONE = {"softmax_over_queries", "weights_returned_dropout_off"}


@pytest.mark.parametrize("name", CASES)
def test_trap_equals_eager(name):
    (function, calls), (same_function, same_calls) = CASES[name](), CASES[name]()
    compiled = Compiled(same_function, compiler="inductor", strict=name not in LEFT_ALONE)
    for arguments, same_arguments in zip(calls, same_calls, strict=True):
        for want, got in zip(tree_leaves(function(*arguments)), tree_leaves(compiled(*same_arguments)), strict=True):
            # A NaN in masked-out K or V may stop leaking.
            assert_same(got.where(~want.isnan(), want) if name == "nan_in_padding" else got, want)
    assert {site.kernel for site in compiled.sites} == ({None} if name in LEFT_ALONE else {"cpu_flash"})


@torch.compiler.config.patch(force_disable_caches=True)
def test_only_inductors_attention_patterns_are_off_and_only_for_us():
    def program(q, k, v):
        return (q @ k.mT / 4.0).softmax(-2) @ v, q[0, 0].T @ k[0, 0] + v[0, 0, :16]

    def fusions(compiled):
        counters.clear()
        compiled(*qkv())
        return counters["inductor"]["fuse_attention"], counters["inductor"]["pattern_matcher_count"]

    attention, others = fusions(Compiled(program, compiler="inductor", strict=False))
    assert attention == 0
    assert others > 0
    assert fusions(torch.compile(lambda q, k, v: (q @ k.mT / 4.0).softmax(-1) @ v))[0] == 1
