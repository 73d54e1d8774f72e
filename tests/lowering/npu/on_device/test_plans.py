"""Whatever the outline or the mask, the planned operator equals SDPA."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from attnpass.lowering.npu.varlen import PLANNED
from attnpass.plans.varlen.outline import Outline
from tests.harness import assert_same, padding, qkv, with_gradients
from tests.lowering.npu.on_device.runs import Run, moved


def check(keep, outline=None, layout="BNSD"):
    batch, _, queries, keys = keep.shape

    def planned(q, k, v, fields, table):
        plan, seen = PLANNED.plan(fields, None, [], table, [batch, queries, keys], q.device)
        order = (0, 1, 2, 3) if layout == "BNSD" else (0, 2, 1, 3)
        out, _ = PLANNED.attend(*(x.permute(order) for x in (q, k, v)), plan, table, layout, 0.5, True)
        return out.permute(order), seen

    def eager(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, keep, scale=0.5, enable_gqa=True), keep.any(-1, keepdim=True)

    operands = qkv(queries, keys, batch, heads=2, kv_heads=1, size=4, requires_grad=True)
    run = Run.of(with_gradients, planned, *moved([*operands, *(([], keep) if outline is None else ([*outline], None))]))
    assert_same(run.result, with_gradients(eager, *operands))
    assert run.syncs == 1
    return run


@st.composite
def outlines(draw):
    batch, queries = draw(st.integers(1, 3)), draw(st.integers(1, 9))
    keys = draw(st.just(queries) | st.integers(1, 9))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))

    def live(length):
        kept = torch.arange(length) < torch.randint(length + 1, (batch, 1), generator=generator)
        holes = torch.rand(batch, length, generator=generator) < 0.7
        return [torch.ones_like(kept), kept, ~kept, holes][draw(st.integers(0, 3))]

    ids = torch.randint(draw(st.integers(1, 3)), (batch, 9), generator=generator)
    ids = ids.sort().values if draw(st.booleans()) else ids
    rows, limits = (
        torch.arange(queries).expand(batch, -1),
        st.sampled_from([99, 0, keys - queries]) | st.integers(-3, 4),
    )
    last = torch.where(live(queries), rows + draw(limits), -1)
    return Outline(rows - draw(limits), last, ids[:, :queries], ids[:, :keys], live(keys))


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(outlines(), st.booleans(), st.sampled_from(["BNSD", "BSND"]))
def test_any_outline(outline, as_table, layout):
    first, last, query_ids, key_ids, live = outline
    key = torch.arange(live.size(1))
    keep = (key >= first[..., None]) & (key <= last[..., None]) & (query_ids[..., None] == key_ids[:, None])
    check((keep & live[:, None])[:, None], None if as_table else outline, layout)


def test_a_right_padded_window_takes_a_call_for_each_band():
    keep = torch.ones(9, 9, dtype=torch.bool).tril().triu(-2) & padding(9, 5, total=9)[:, None, None]
    assert [(call.sparse_mode, call.pre_tockens, call.next_tockens) for call in check(keep).calls] == [
        (4, 2, 0),
        (4, 0, 2),
    ]


def test_more_sequences_than_one_call_takes():
    keep = torch.eye(520, dtype=torch.bool).expand(2, 1, -1, -1)
    assert [len(call.actual_seq_qlen) for call in check(keep).calls] == [1024, 16]


def test_values_of_another_length_than_the_keys_are_refused():
    (q, k, _), (_, _, v), keep = moved([qkv(9), qkv(12), padding(5, 5, total=9)[:, None, None]])
    plan, _ = PLANNED.plan([], None, [], keep, [2, 9, 9], q.device)
    with pytest.raises(RuntimeError, match="K is"):
        PLANNED.attend(q, k, v, plan, keep, "BNSD", 0.5, False)
