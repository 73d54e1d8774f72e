"""The native operators refuse bad arguments before they touch memory."""

import math

import pytest
import torch

from attnpass.lowering.cpu import build, ops
from attnpass.masks.program import Opcode
from tests.harness import qkv

TABLE = [Opcode.TABLE, 1]
MASK = torch.ones(2, 1, 70, 70, dtype=torch.bool)


@pytest.fixture(autouse=True)
def _native_library():
    build.load()


def attend(**changes):
    q, k, v = qkv()
    arguments = {"query": q, "key": k, "value": v, "bias": None, "sinks": None, "plan": None, "seed": None}
    arguments |= {"scale": 1.0, "softcap": 0.0, "fill": -math.inf, "dropout": 0.0, "flags": 0}
    return ops.attend(**arguments | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": torch.zeros(4, 70, 16)}, "four dimensions"),
        ({"query": torch.zeros(2, 4, 70, 16, dtype=torch.float64)}, "expected float32"),
        ({"key": torch.zeros(2, 4, 70, 16, dtype=torch.bfloat16)}, "K must be Float"),
        ({"key": torch.zeros(2, 3, 70, 16)}, "cannot share"),
        ({"key": torch.zeros(2, 4, 70, 8)}, "K has shape"),
        ({"value": torch.zeros(2, 4, 69, 16)}, "V has shape"),
        ({"key": torch.zeros(2, 4, 0, 16)}, "must not be empty"),
        ({"query": torch.zeros(1).expand(2, 4, 2**24 + 1, 16)}, "at most"),
        ({"bias": torch.zeros(2, 4, 70, 70)}, "same bias"),
        ({"sinks": torch.zeros(1, 3, 1, 1)}, "sinks has shape"),
        ({"dropout": 0.5}, "needs a seed"),
        ({"plan": torch.zeros(3, dtype=torch.int64)}, "not a plan"),
        ({"plan": torch.zeros(99)}, "must be Long"),
    ],
)
def test_bad_attention_arguments(changes, message):
    with pytest.raises(RuntimeError, match=message):
        attend(**changes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([Opcode.AND, 0], []), "malformed"),
        ((TABLE * 2, [MASK, MASK]), "malformed"),
        ((TABLE * 33 + [Opcode.AND, 0] * 32, [MASK] * 33), "too deep"),
        (([9, 0], []), "unknown opcode"),
        ((TABLE, []), "needs more operands"),
        ((TABLE, [MASK, MASK]), "left over"),
        ((TABLE, [MASK.float()]), "must be Bool"),
        ((TABLE, [MASK[..., :69]]), "does not fit"),
        (([Opcode.TABLE, 2], [MASK[..., :34]]), "does not fit"),
        (([Opcode.TABLE, 0], [MASK]), "at least one key"),
    ],
)
def test_bad_plan_arguments(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        ops.plan(*arguments, None, False, 70, 70)


def test_a_plan_for_another_call_is_refused():
    with pytest.raises(RuntimeError, match="plan is for 70 x 60"):
        attend(plan=ops.plan(TABLE, [MASK[..., :60]], None, False, 70, 60))
    with pytest.raises(RuntimeError, match="does not fit this call"):
        attend(plan=ops.plan(TABLE, [MASK.repeat(2, 1, 1, 1)], None, False, 70, 70))
    with pytest.raises(RuntimeError, match="does not fit this call"):
        attend(plan=ops.plan(TABLE, [MASK], None, False, 70, 70)[:-1])


def test_a_damaged_plan_is_refused_or_harmless():
    positions = torch.arange(70).view(1, 1, 1, 70)
    plan = ops.plan(
        [*TABLE, Opcode.ROW_AT_LEAST, 0, Opcode.AND, 0], [MASK, positions.mT, positions], None, False, 70, 70
    )
    refused = 0
    for position in range(60):
        for value in (-1, 0, 2, 1000, 2**32, 2**62, -(2**63)):
            try:
                attend(plan=plan.index_fill(0, torch.tensor(position), value))
            except RuntimeError:
                refused += 1
    assert refused > 100
