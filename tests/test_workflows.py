"""attnpass where people use it: generation, training, regional compilation and threads."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.nn.functional import scaled_dot_product_attention as sdpa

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


@pytest.mark.parametrize("impl", ["sdpa", "eager"])
def test_training_on_packed_documents_follows_eager(impl):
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
    compiled = Compiled(twin, fullgraph=False)
    assert_same(train(twin, compiled), train(model, model))
    assert [site.kernel for site in compiled.sites] == ["cpu_flash"] * 2


@torch.no_grad()
def test_regional_compilation_does_not_recompile_for_new_mask_values():
    model, inputs = CASES["qwen_image_padded"]("tiny")
    regional = copy.deepcopy(model)
    regional.compile_repeated_blocks(backend="attnpass", fullgraph=True, options={"compiler": "eager", "strict": True})
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in ((7, 1), (3, 11), (12, 5)):
            inputs["encoder_hidden_states_mask"] = padding(*lengths, total=12)
            assert_same(main_output(regional(**inputs)), main_output(model(**inputs)))


@pytest.mark.parametrize("kernel", ["cpu_flash", "sliced_sdpa"])
def test_self_and_cross_attention_each_get_their_own_plan(kernel):
    def block(x, memory, pad):
        x = sdpa(x, x, x, pad[:, None, None, : x.size(2)])
        return sdpa(x, memory, memory, pad[:, None, None])

    x, memory, _ = qkv(65, 16 * 65 + 1, requires_grad=True)
    compiled = check(block, x, memory, padding(1025, 64, total=1041), kernels=[kernel])
    assert (
        compiled.count(torch.ops.attnpass.plan.default) + compiled.count(torch.ops.attnpass.slice_plan_reusable.default)
        == 2
    )


def test_threads_get_their_own_answers():
    compiled, inputs = Compiled(lambda *x: sdpa(*x), compiler="inductor"), qkv(200)
    masks = [torch.rand(200, 200) < 0.1 * (n + 1) for n in range(8)] * 5
    compiled(*inputs, masks[0])
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda mask: compiled(*inputs, mask), masks))
    assert_same(results, [sdpa(*inputs, mask) for mask in masks])
