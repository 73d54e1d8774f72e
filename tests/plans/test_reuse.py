"""attnpass.reuse_plans()"""

import copy
import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnpass
from attnpass.plans import reuse
from tests.harness import Compiled, assert_same, padding, positions, qkv
from tests.zoo import CASES, main_output

L = 512


def plans_made(run):
    with torch.profiler.profile() as profile:
        run()
    return sum(event.name in ("attnpass::plan", "attnpass::slice_plan") for event in profile.events())


def padded(q, k, v, pad):
    return sdpa(q, k, v, pad[:, None, None])


@pytest.mark.parametrize("kernel", ["cpu_flash", "sliced_sdpa"])
@torch.inference_mode()
def test_each_prompt_is_planned_once_and_nothing_recompiles(kernel):
    compiled, inputs = Compiled(padded, kernels=[kernel], compiler="inductor"), qkv(L, heads=1)
    prompts = padding(400, 30, total=L), padding(5, 5, total=L)

    def loop():
        for pad in prompts * 3:
            assert_same(compiled(*inputs, pad), padded(*inputs, pad))

    loop()
    with attnpass.reuse_plans():
        assert plans_made(loop) == 2
    assert plans_made(loop) == 6
    assert len(compiled.graphs) == 1


@pytest.mark.parametrize("name", ["qwen_image_padded", "ltx"])
@torch.inference_mode()
def test_a_denoising_loop_over_regionally_compiled_blocks(name):
    model, positive = CASES[name]("tiny")
    (key,) = [key for key in positive if "mask" in key]
    negative, regional = positive | {key: positive[key].flip(0)}, copy.deepcopy(model)
    options = {"compiler": "eager", "kernels": ["sliced_sdpa"], "strict": True}
    regional.compile_repeated_blocks(backend="attnpass", fullgraph=True, options=options)

    def loop():
        for inputs in (positive, negative) * 3:
            assert_same(main_output(regional(**inputs)), main_output(model(**inputs)))

    loop()
    with attnpass.reuse_plans():
        assert plans_made(loop) == {"qwen_image_padded": 2, "ltx": 3}[name]  # LTX's self-attention has a plan too
        assert plans_made(loop) == 0


def test_masks_from_one_tensor_are_kept_apart():
    def attend(q, k, v, pad, offset):
        i, j = positions(q, k)
        masks = pad[:, None, None], ~pad[:, None, None], pad[:, None, None] & (j <= i + offset), pad.cumsum(1)[:1] < 9
        return [sdpa(q, k, v, mask) for mask in masks]

    compiled, inputs = Compiled(attend, dynamic=True, kernels=["sliced_sdpa"]), qkv()
    with attnpass.reuse_plans():
        for pad in (padding(60, 20), ~padding(30, 20)):
            for offset in (3, 11, 3):
                assert_same(compiled(*inputs, pad, offset), attend(*inputs, pad, offset))


def test_memory_is_bounded_and_nothing_is_held_afterwards(monkeypatch):
    monkeypatch.setattr(reuse, "MAX_PLANS", 4)
    compiled, inputs, masks = Compiled(padded, kernels=["sliced_sdpa"]), qkv(), []
    compiled(*inputs, padding(1, 1))

    def alive():
        gc.collect()
        return sum(not mask.expired() for mask in masks)

    with attnpass.reuse_plans():
        for length in range(20):
            pad = padding(length, 70)
            masks.append(StorageWeakRef(pad.untyped_storage()))
            assert_same(compiled(*inputs, pad), padded(*inputs, pad))
        del pad
        assert alive() == 4
    assert alive() == 0


def test_operators_that_read_values_on_the_host_stay_out_of_device_graphs():
    compiled = Compiled(padded, kernels=["sliced_sdpa"])
    compiled(*qkv(), padding(3, 9))
    ours = [node.target for node in compiled.nodes() if getattr(node.target, "namespace", "") == "attnpass"]
    assert [torch.Tag.cudagraph_unsafe in op.tags for op in ours] == [True, True]
