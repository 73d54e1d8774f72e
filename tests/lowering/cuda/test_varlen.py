"""Padding, windows and documents as sequences for the varlen kernel."""

import math

import pytest
import torch
import torch.nn.functional as F

import attnpass
from attnpass.compat import cuda
from attnpass.lowering.cuda import ops, schedule
from attnpass.lowering.cuda.ops import PLANNED
from attnpass.plans.varlen.outline import Outline
from tests.harness import Compiled, assert_same, padding, qkv, with_gradients
from tests.lowering.cuda import stand_in
from tests.lowering.cuda.runs import (
    DEVICE,
    ON_GPU,
    OnCuda,
    documents,
    hidden_by,
    indices,
    moved,
    refusal,
    same_document,
)


def operands(queries=30, keys=None, **options):
    return qkv(queries, keys, **{"dtype": torch.float16, "requires_grad": True, **options})


def assert_calls(*expected):
    """Each as (query counts, key counts, window). The real kernel keeps no record."""
    assert ON_GPU or [(call.queries, call.keys, call.window) for call in stand_in.flash_calls] == list(expected)


def padded(q, k, v, live):
    return F.scaled_dot_product_attention(q, k, v, live[:, None, None], enable_gqa=True)


def causal_padded(q, k, v, live):
    i, j = indices(q, k)
    return F.scaled_dot_product_attention(q, k, v, (j <= i) & live[:, None, None])


def packed(q, k, v, ids):
    i, j = indices(q, k)
    return F.scaled_dot_product_attention(q, k, v, (j <= i) & same_document(ids), enable_gqa=True)


def test_padding_with_holes_needs_no_plan():
    def layers(q, k, v, live):
        return padded(padded(q, k, v, live), k, v, live)

    live = torch.stack([torch.arange(30) % 3 > 0, torch.zeros(30, dtype=torch.bool), torch.ones(30, dtype=torch.bool)])
    compiled = OnCuda(layers, "varlen").check(*operands(7, 30, batch=3, kv_heads=2), live)
    assert [compiled.count(op) for op in (ops.pack_keys, cuda.varlen_op(), PLANNED.reusable_plan)] == [1, 2, 0]
    assert_calls(*[([7, 7, 7], [20, 1, 30], (-1, -1))] * 2)
    assert ON_GPU or stand_in.flash_calls[0].kv_heads == (2 if cuda.varlen_shares_heads() else 4)


def test_a_fixed_window_needs_no_mask():
    def attend(q, k, v):
        i, j = indices(q, k)
        return F.scaled_dot_product_attention(q, k, v, (j <= i + 10) & (j > i + 5))

    assert OnCuda(attend, "varlen").check(*operands(20, 30)).site.rewrites == ["flash_window"]
    assert_calls(([20, 20], [30, 30], (4, 0)))


def test_documents_are_one_call():
    compiled = OnCuda(packed, "varlen").check(*operands(kv_heads=2), documents([10, 1, 19], [30]))
    assert compiled.site.rewrites == ["plan_sequences"]
    assert_calls(([10, 1, 19, 30], [10, 1, 19, 30], (-1, 0)))


def test_more_documents_than_one_launch_holds_are_split(monkeypatch):
    monkeypatch.setattr(schedule, "MAX_GRID", 3)
    OnCuda(packed, "varlen").check(*operands(), documents([10, 1, 19], [30]))
    assert_calls(([10, 1, 19], [10, 1, 19], (-1, 0)), ([30], [30], (-1, 0)))


def test_causal_padding_on_either_side_and_with_holes():
    compiled = OnCuda(causal_padded, "varlen")
    for live in (padding(30, 12, total=30).flip(1), padding(25, 12, total=30), torch.rand(2, 30) < 0.5):
        compiled.check(*operands(), live)
    assert len(compiled.graphs) == 1
    assert_calls(([30, 12], [30, 12], (-1, 0)), ([25, 12], [25, 12], (-1, 0)), ([5, 18], [25, 12], (-1, -1)))


@pytest.mark.parametrize("function", [padded, packed])
def test_new_lengths_do_not_recompile(function):
    compiled = OnCuda(function, "varlen", dynamic=True, compiler="aot_eager")
    for length in (30, 21):
        ids = documents([9, length - 9], [length], [length - 1, 1])
        compiled.check(*operands(length, batch=3), ids if function is packed else ids == 0)
    assert len(compiled.graphs) == 1


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("spelling", "fill"), [("added", -math.inf), ("added", "lowest"), ("overwritten", -1e9)])
def test_empty_rows_give_eagers_value(spelling, fill, causal):
    def attend(q, k, v, live):
        i, j = indices(q, k)
        return hidden_by(spelling, fill, q, k, v, live[:, None, None] & ((j <= i) if causal else True))

    inputs = operands(dtype=torch.bfloat16, requires_grad=fill != -math.inf)
    OnCuda(attend, "varlen").check(*inputs, padding(0, 12, total=30).flip(1))


def test_nan_in_hidden_keys_stays_out():
    (q, k, v), live = operands(requires_grad=False), padding(0, 12, total=30)
    want = padded(q, k, v, live)
    k[:, :, 20] = v[:, :, 20] = k[0] = v[0] = math.nan
    assert_same(OnCuda(padded, "varlen")(*moved([q, k, v, live])).cpu(), want)


def test_one_query_with_grouped_heads():
    OnCuda(padded, "varlen").check(*operands(1, 30, kv_heads=1), padding(30, 12, total=30))


def random_outline():
    def pick(*choices):
        return choices[int(torch.randint(len(choices), ()))]

    batch, queries = pick(1, 2, 3), pick(*range(1, 10))
    keys = pick(queries, pick(*range(1, 10)))

    def live(length):
        kept = torch.arange(length) < torch.randint(length + 1, (batch, 1))
        return pick(torch.ones_like(kept), kept, ~kept, torch.rand(batch, length) < 0.7)

    ids = torch.randint(pick(1, 2, 3), (batch, 9))
    ids, rows = pick(ids, ids.sort().values), torch.arange(queries).expand(batch, -1)
    behind, ahead = (pick(99, 0, keys - queries, pick(*range(-3, 5))) for _ in range(2))
    return Outline(
        rows - behind, torch.where(live(queries), rows + ahead, -1), ids[:, :queries], ids[:, :keys], live(keys)
    )


def test_any_outline_equals_sdpa():
    as_sequences = 0
    for trial in range(120):
        outline = random_outline()
        keep = outline.table(torch.device("cpu"))
        batch, _, queries, keys = keep.shape
        fields, table = moved(([], keep) if trial % 2 else (list(outline), None))
        plan, seen = PLANNED.plan(fields, None, [], table, [batch, queries, keys], torch.device(DEVICE))

        def planned(*inputs, plan=plan, table=table):
            return PLANNED.attend(*(x.transpose(1, 2) for x in inputs), plan, table, "BSND", 0.25, True)[0].transpose(
                1, 2
            )

        inputs = operands(queries, keys, batch=batch, heads=2)
        want = with_gradients(F.scaled_dot_product_attention, *inputs, keep)
        assert_same(moved(with_gradients(planned, *moved(inputs)), "cpu"), want)
        assert seen.cpu().equal(keep.any(-1, keepdim=True))
        as_sequences += isinstance(
            PLANNED.schedule(*(x.transpose(1, 2) for x in inputs), plan, table, "BSND"), schedule.Packed
        )
    assert 90 < as_sequences < 120


def test_the_operators_agree_with_their_fake_kernels():
    checks = {"test_utils": ("test_schema", "test_faketensor")}
    live, inputs = moved(padding(0, 12, total=30)), [x.transpose(1, 2) for x in moved(operands(requires_grad=False))]
    torch.library.opcheck(ops.pack_keys, (live, live[:, :7]), **checks)
    table = live[:, None, None]
    plan, _ = PLANNED.plan([], None, [], table, [2, 30, 30], live.device)
    torch.library.opcheck(PLANNED.attend, (*inputs, plan, table, "BSND", 0.25, True), **checks)
    out, saved = PLANNED.attend(*inputs, plan, table, "BSND", 0.25, True)
    torch.library.opcheck(PLANNED.attend_backward, (out, out, saved, *inputs, plan, table, "BSND", 0.25), **checks)


def test_what_it_declines():
    def filled(q, k, v, live):
        return hidden_by("sdpa", -10000.0, q, k, v, live[:, None, None])

    def dilated(q, k, v):
        i, j = indices(q, k)
        return F.scaled_dot_product_attention(q, k, v, (i * j) % 3 == 0)

    live = padding(30, 12, total=30)
    assert "outweigh a fill" in refusal(filled, "varlen", *operands(), live)
    assert "more than a band" in refusal(dilated, "varlen", *operands())
    assert "multiple of 8" in refusal(padded, "varlen", *operands(size=12), live)
    assert "A bias" in refusal(F.scaled_dot_product_attention, "varlen", *operands(), torch.randn(30, 30).half())


def test_cpu_tensors_can_only_be_previewed(monkeypatch):
    monkeypatch.setattr(cuda, "has_kernel", lambda op, device: False)
    inputs, options = (*operands(), padding(30, 12, total=30)), {"target": "cuda", "kernels": ["varlen"]}
    compiled = Compiled(padded, compiler="eager", **options)
    assert_same(compiled(*inputs), padded(*inputs))
    assert "only `explain`" in compiled.site.declined[0]
    assert attnpass.explain(padded, **options)(*inputs).sites[0].kernel == "varlen"
