"""attnpass where people use it: generation, training, regional compilation and threads."""

import contextlib
import copy
import functools
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import attnpass
from attnpass.backend import Backend
from tests.harness import Compiled, assert_same, check, padding, qkv
from tests.zoo import CASES, main_output
from tests.zoo.common import Size, text_inputs
from tests.zoo.language import decoder_fields, transformers_model


def llama(impl="sdpa"):
    return transformers_model("llama", impl, "AutoModelForCausalLM", **decoder_fields(Size("tiny")))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_eagers_tokens_with_no_more_graphs(cache):
    model = llama().eval()
    arguments = text_inputs("left_padded", 12) | {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    arguments |= {"cache_implementation": cache, "disable_compile": True}
    want, forward, stock = model.generate(**arguments), model.forward, CompileCounter()
    model.forward = torch.compile(forward, backend=stock)
    model.generate(**arguments)
    torch.compiler.reset()
    compiled = Compiled(forward, fullgraph=False, compiler="eager")
    model.forward = compiled.wrapped
    assert torch.equal(model.generate(**arguments), want)
    assert {site.kernel for site in compiled.sites} == {"cpu_flash"}
    assert len(compiled.graphs) == stock.frame_count


@pytest.mark.parametrize(("impl", "checkpointing"), [("sdpa", False), ("eager", False), ("sdpa", True)])
# transformers sets a context variable in each layer, which Dynamo would not trace inside a checkpoint.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_training_on_packed_documents_follows_eager(impl, checkpointing):
    inputs = text_inputs("packed", 80)

    def train(model, forward):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        for _ in range(4):
            optimizer.zero_grad()
            losses.append(forward(**inputs, labels=inputs["input_ids"], use_cache=False).loss)
            losses[-1].backward()
            optimizer.step()
        return losses, [parameter.grad for parameter in model.parameters()]

    model = llama(impl)
    twin = copy.deepcopy(model)
    for layer in twin.model.layers if checkpointing else ():
        layer.self_attn.forward = functools.partial(checkpoint, layer.self_attn.forward, use_reentrant=False)
    compiled = Compiled(twin, fullgraph=False)
    assert_same(train(twin, compiled), train(model, model))
    assert compiled.count(torch.ops.higher_order.tag_activation_checkpoint) == 2 * checkpointing
    assert [site.kernel for site in compiled.sites] == ["cpu_flash"] * 2


@pytest.mark.parametrize("kernel", ["cpu_flash", "sliced_sdpa"])
def test_self_and_cross_attention_each_get_their_own_plan(kernel):
    def block(x, memory, pad):
        x = sdpa(x, x, x, pad[:, None, None, : x.size(2)])
        return sdpa(x, memory, memory, pad[:, None, None])

    x, memory, _ = qkv(65, 16 * 65 + 1, requires_grad=True)
    compiled = check(block, x, memory, padding(1025, 64, total=1041), kernels=[kernel], expect=kernel)
    assert (
        compiled.count(torch.ops.attnpass.plan.default) + compiled.count(torch.ops.attnpass.slice_plan_reusable.default)
        == 2
    )


def test_threads_get_their_own_answers():
    # torch 2.11 keeps `fullgraph` in a global, which threads leave set. No later graph break is then compiled past.
    compiled, inputs = Compiled(lambda *x: sdpa(*x), compiler="inductor", fullgraph=False), qkv(200)
    masks = [torch.rand(200, 200) < 0.1 * (n + 1) for n in range(8)] * 5
    compiled(*inputs, masks[0])
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda mask: compiled(*inputs, mask), masks))
    assert_same(results, [sdpa(*inputs, mask) for mask in masks])
    assert compiled.site.kernel == "cpu_flash"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("scope", [contextlib.nullcontext, attnpass.reuse_plans])
def test_memory_is_flat_over_many_calls_with_changing_masks(scope):
    compiled, inputs = Compiled(lambda *x: sdpa(*x)), qkv(64, 4096, batch=1, heads=1, size=4)

    def resident_after(calls):
        for _ in range(calls):
            compiled(*inputs, torch.rand(1, 4096) < 0.002)
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * resource.getpagesize()

    with scope():
        # Keeping each call's plan would add 320 MiB.
        before = resident_after(500)
        assert resident_after(10_000) - before < 16 << 20


@torch.no_grad()
def test_qwen_image_2_1_compiles_block_by_block_without_a_break():
    (model, inputs), report = CASES["qwen_image21_segments"](), attnpass.Report()
    want = main_output(model(**inputs))
    model.compile_repeated_blocks(
        backend=Backend(report), fullgraph=True, options={"compiler": "eager", "strict": True}
    )
    with attnpass.reuse_plans():
        assert_same(main_output(model(**inputs)), want)
    assert {site.kernel for site in report.sites} == {"cpu_flash"}
