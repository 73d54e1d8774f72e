"""Each kind of mask reaches the kernel in its cheapest form, and gives eager's outputs and gradients."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from attnpass.lowering.npu.varlen import PLANNED
from tests.harness import assert_same, padding, qkv, with_gradients
from tests.lowering.npu.on_device.runs import COMPRESSED_BYTES, OnDevice, Run, indices, moved
from tests.lowering.npu.stand_in import vendor

sdpa = F.scaled_dot_product_attention


def masked_by(rule):
    return lambda q, k, v, *data: sdpa(q, k, v, rule(*indices(q, k), *data), enable_gqa=True)


def key_padding(q, k, v, live):
    return sdpa(q, k, v, live[:, None, None])


# The rule, the lengths of Q and K, and the call's sparse mode, pre_tockens and next_tockens.
WINDOWS = {
    "all ones": (lambda i, j: i + j >= 0, 9, 14, (0, 2**31 - 1, 2**31 - 1)),
    "top left": (lambda i, j: j <= i, 14, 9, (2, 2**31 - 1, 0)),
    "bottom right": (lambda i, j: j <= i + 5, 9, 14, (3, 2**31 - 1, 0)),
    "sliding window with a cache": (lambda i, j: (j <= i + 5) & (j > i + 2), 9, 14, (4, 2, 0)),
    "two-sided": (lambda i, j: (j <= i + 1) & (j >= i - 3), 14, 14, (4, 3, 1)),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_a_fixed_window_becomes_a_sparse_mode(name):
    rule, queries, keys, expected = WINDOWS[name]
    compiled = OnDevice(masked_by(rule))
    run = compiled.check(*qkv(queries, keys, kv_heads=2, requires_grad=True))
    assert compiled.site.kernel == "npu_fusion_attention"
    assert (run.call.sparse_mode, run.call.pre_tockens, run.call.next_tockens) == expected
    assert (run.syncs, run.mask_bytes) == (0, COMPRESSED_BYTES if expected[0] else 0)


def test_the_chip_decides_the_operator(chip):
    def two_layers(q, k, v, live):
        return key_padding(sdpa(q, k, v, is_causal=True), k, v, live)

    OnDevice(two_layers).check(*qkv(9, requires_grad=True), padding(9, 4, total=9))
    suffix = "_v3" if chip == vendor.ASCEND_910B else ""
    assert {call.name for call in vendor.calls} == {f"npu_fusion_attention{x}{suffix}" for x in ("", "_grad")}


def test_the_compressed_mask_is_made_once():
    compiled = OnDevice(lambda q, k, v: sdpa(sdpa(q, k, v, is_causal=True), k, v, is_causal=True), compiler=None)
    with torch.inference_mode():
        first = compiled.check(*qkv(9))
    second = compiled.check(*qkv(9, requires_grad=True))
    assert len({call.atten_mask.data_ptr() for call in first.calls + second.calls}) == 1


def test_a_window_with_empty_rows_drops_them_without_a_sync():
    run = OnDevice(masked_by(lambda i, j: j <= i - 5)).check(*qkv(14, 9, requires_grad=True))
    assert (run.forms, run.syncs, run.call.query.size(2)) == ({("BNSD", 2)}, 0, 9)


def test_key_padding_follows_the_values_and_builds_no_mask():
    compiled, operands = OnDevice(key_padding), qkv(7, 12, requires_grad=True)
    holes = torch.tensor([[1, 1, 0, 0] * 3, [0, 1] * 6]).bool()
    for live, layout, key_shape in [
        (padding(12, 12, total=12), "BNSD", (2, 4, 12, 16)),
        (padding(5, 5, total=12), "BNSD", (2, 4, 5, 16)),
        (padding(12, 3, total=12), "TND", (15, 4, 16)),
        (holes, "TND", (12, 4, 16)),
        (padding(0, 4, total=12), "TND", (4, 4, 16)),
    ]:
        run = compiled.check(*operands, live)
        assert (run.call.input_layout, run.call.key.shape, run.syncs, run.mask_bytes) == (layout, key_shape, 1, 0)
    assert compiled.check(*operands, padding(0, 0, total=12)).calls == []
    assert (len(compiled.graphs), compiled.site.kernel) == (1, "npu_fusion_varlen")
    assert "drop_full_mask" in compiled.site.rewrites


def test_a_mask_changed_behind_autograds_back_is_followed():
    compiled, operands, live = OnDevice(key_padding), qkv(7), padding(7, 7, total=7)
    arguments = moved([*operands, live])
    compiled(*arguments)
    live[0, 2:] = False
    arguments[-1].data.copy_(live)
    assert_same(compiled(*arguments).cpu(), key_padding(*operands, live))
    assert len(compiled.graphs) == 1


def test_each_distinct_mask_costs_one_sync():
    def layers(q, k, v, first, second):
        for live in (first, second) * 3:
            q = key_padding(q, k, v, live & live)
        return q

    run = OnDevice(layers).check(*qkv(9, requires_grad=True), padding(9, 4, total=9), padding(2, 5, total=9))
    assert (len(run.calls), run.syncs) == (6, 2)


def test_documents_become_sequences_in_any_order():
    compiled = OnDevice(masked_by(lambda i, j, ids: ((ids[:, :, None] == ids[:, None]) & (j <= i))[:, None]))
    operands = qkv(6, kv_heads=2, requires_grad=True)
    for ids, ends in [([[0, 0, 1, 1, 1, 2], [5] * 6], [2, 5, 6, 12]), ([[7, -1, 7, -1, 7, 7]] * 2, [2, 6, 8, 12])]:
        run = compiled.check(*operands, torch.tensor(ids))
        assert (run.forms, run.call.actual_seq_qlen.tolist()) == ({("TND", 2)}, ends)
    assert compiled.largest_tensor() <= operands[0].numel()


def test_holes_under_a_causal_mask_get_one_mask_for_all_layers():
    layer = masked_by(lambda i, j, live: (j <= i) & live[:, None, None])
    compiled = OnDevice(lambda q, k, v, live: layer(layer(q, k, v, live), k, v, live))
    live = torch.tensor([[0, 1, 0, 0, 1, 1], [1] * 6]).bool()
    run = compiled.check(*qkv(6, requires_grad=True), live)
    assert (run.forms, run.syncs, run.mask_bytes) == ({("BNSD", 1)}, 1, 2 * 6 * 6)


def test_a_finished_mask_is_recognised_by_its_values():
    compiled, operands = OnDevice(lambda q, k, v, mask: sdpa(q, k, v, mask)), qkv(8, requires_grad=True)
    ones, scattered = torch.ones(2, 1, 8, 8, dtype=torch.bool), torch.rand(2, 1, 8, 8) < 0.5
    scattered[:, :, 3] = False
    for mask, form, size in [
        (ones, ("BNSD", 0), 0),
        (ones.tril(), ("BNSD", 2), COMPRESSED_BYTES),
        (ones.tril() & ~padding(0, 3, total=8)[:, None, None], ("TND", 2), COMPRESSED_BYTES),
        (scattered, ("BNSD", 1), 2 * 8 * 8),
    ]:
        run = compiled.check(*operands, mask)
        assert (run.forms, run.syncs, run.mask_bytes) == ({form}, 1, size)
    assert len(compiled.graphs) == 1


@pytest.mark.parametrize("kernel", ["npu_fusion_varlen", "npu_fusion_attention"])
@pytest.mark.parametrize(
    ("given", "legal"), [((7, 9), (1, 1, 7, 9)), ((1, 4, 7, 9), (2, 4, 7, 9)), ((2, 4, 1, 9), (2, 4, 7, 9))]
)
def test_other_masks_get_the_smallest_legal_shape(kernel, given, legal):
    compiled = OnDevice(lambda q, k, v, mask: sdpa(q, k, v, mask), kernels=[kernel], compiler="eager")
    run = compiled.check(*qkv(7, 9, requires_grad=True), torch.rand(given) < 0.3)
    assert (run.call.atten_mask.shape, run.syncs) == (legal, int(kernel == "npu_fusion_varlen"))


def test_a_fixed_pattern_is_built_once_without_a_sync():
    layer = masked_by(lambda i, j: (i * j) % 3 == 1)
    run = OnDevice(lambda q, k, v: layer(layer(q, k, v), k, v)).check(*qkv(9, requires_grad=True))
    assert (run.forms, run.syncs, run.mask_bytes) == ({("BNSD", 1)}, 0, 9 * 9)


def test_dynamic_shapes_do_not_recompile():
    def layers(q, k, v, live):
        i, j = indices(q, k)
        q = sdpa(q, k, v, j <= i + (k.size(2) - q.size(2)))
        return key_padding(sdpa(q, q, q, is_causal=True), k, v, live).transpose(1, 2).flatten(2)

    compiled = OnDevice(layers, dynamic=True)
    for queries, keys, lengths in [(7, 12, (12, 3)), (11, 5, (5, 5, 1)), (6, 6, (2, 6))]:
        operands = qkv(queries, keys, batch=len(lengths), requires_grad=True)
        assert compiled.check(*operands, padding(*lengths, total=keys)).syncs == 1
    assert len(compiled.graphs) == 1


def test_checkpointing_and_autocast():
    def block(q, k, v, live):
        with torch.autocast(q.device.type, torch.bfloat16):
            return key_padding(q, k, v, live)

    compiled = OnDevice(lambda *args: checkpoint(block, *args, use_reentrant=False))
    q, k, v = qkv(9, dtype=torch.bfloat16, requires_grad=True)
    run = compiled.check(q, k.detach().float(), v.detach().float(), padding(9, 4, total=9))
    assert (run.forms, run.calls[0].key.dtype) == ({("TND", 0)}, torch.bfloat16)


def test_a_schedule_lives_as_long_as_its_plan_and_can_be_made_again():
    compiled, arguments = OnDevice(key_padding), [*qkv(9, requires_grad=True), padding(9, 4, total=9)]
    gc.collect()

    def with_copies_saved(*args):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
            out = compiled(*args)
        assert not PLANNED.planner._schedules
        return out

    assert_same(
        Run.of(with_gradients, with_copies_saved, *moved(arguments)).result, with_gradients(key_padding, *arguments)
    )
