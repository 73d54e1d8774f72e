"""A torch_npu module for the stand-in device, with the reference behind its operators. It records each call."""

import functools
import importlib.machinery
import sys
from types import ModuleType, SimpleNamespace

import torch
from torch.utils._pytree import tree_map

from attnpass.compat import named_arguments
from tests.lowering.npu.stand_in import device, reference
from tests.lowering.npu.stand_in.reference import require
from tests.lowering.npu.stand_in.schemas import INFERENCE_SCHEMAS, SCHEMAS

ASCEND_910B, ASCEND_310B, ASCEND_950 = 220, 240, 260
chip = SimpleNamespace(version=ASCEND_910B)
calls = []  # each has the operator's arguments as attributes, and its `name` and `results`
_library = torch.library.Library("npu", "DEF")
_HOST_ARGUMENTS = ("actual_seq_qlen", "actual_seq_kvlen")


def install():
    device.install()
    for name, schema in SCHEMAS.items():
        _library.define(name + schema)
        _library.impl(name, torch.compiler.disable(functools.partial(_run, name)), "PrivateUse1")
        torch.library.register_fake(f"npu::{name}", functools.partial(_fake, name), lib=_library)
        if "grad" not in name:
            torch.library.register_autograd(
                f"npu::{name}", _differentiate, setup_context=functools.partial(_save, name), lib=_library
            )
    for name, schema in INFERENCE_SCHEMAS.items():  # attnpass opens their calls, so they need only shapes
        _library.define(name + schema)
        torch.library.register_fake(f"npu::{name}", functools.partial(_fake_inference, name), lib=_library)
    torch._dynamo.register_backend(_torchair, "npu")
    torch._dynamo.register_backend(_inductors_first_pass, "npu_inductor")
    torch._dynamo.register_backend(lambda graph, inputs: graph.forward, "npugraph_ex")
    module = sys.modules["torch_npu"] = ModuleType("torch_npu")
    module.npu = SimpleNamespace(get_soc_version=lambda: chip.version)
    module.__spec__ = importlib.machinery.ModuleSpec("torch_npu", None)
    module.npu_fusion_attention = torch.ops.npu.npu_fusion_attention  # transformers imports it


def _fake_inference(name, query, *args, **kwargs):
    return (torch.empty_like(query), query.new_empty(0)) if "infer" in name else torch.empty_like(query)


def _torchair(graph, inputs):
    """It has a converter for the first version alone, and none for operators written in Python."""
    names = [str(node.target) for node in graph.graph.nodes if not str(node.target).endswith("compressed_mask.default")]
    require(not any("_v3" in name or name.startswith("attnpass.") for name in names), "torchair has no converter")
    return graph.forward


def _inductors_first_pass(graph, inputs):
    """NPU Inductor turns this overload into v3, whatever the chip."""
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.npu.npu_fusion_attention.default):
        node.target = torch.ops.npu.npu_fusion_attention_v3.default
    graph.recompile()
    return graph.forward


def _named(name, args, kwargs):
    return named_arguments(getattr(torch.ops.npu, name).default, args, kwargs)


def _results(name, query, tensors, seed):
    if "grad" in name:
        return *tensors, query.new_empty(0), query.new_empty(0)
    seeds = [query.new_full((1,), x, dtype=torch.int64) for x in (seed, 0)] if name.endswith("v3") else [seed, 0, 0]
    return *tensors, query.new_empty(0), *seeds


def _run(name, *args, **kwargs):
    arguments = _named(name, args, kwargs)
    require(chip.version < ASCEND_950 or not name.endswith("v3"), "v3 does not run on the Ascend 950")
    require(not ASCEND_310B <= chip.version < 250, "the Ascend 310B has no fusion attention")
    for argument, value in arguments.items():
        if isinstance(value, torch.Tensor):
            require((value.device.type == "cpu") == (argument in _HOST_ARGUMENTS), f"{argument} is on {value.device}")
            require(argument not in _HOST_ARGUMENTS or value.dtype == torch.int64, f"{argument} is not int64")
    call = SimpleNamespace(**tree_map(device.host_view, arguments))
    if "grad" in name:
        seed = 0 if call.keep_prob == 1 else int(call.seed)
        tensors = reference.backward(call, seed)
    else:
        seed = 0 if call.keep_prob == 1 else int(torch.randint(1, 2**31, ()))
        tensors = reference.forward(call, seed)
    results = tree_map(device.device_view, _results(name, call.query, tensors, seed))
    calls.append(SimpleNamespace(name=name, results=results, **arguments))
    return results


def _fake(name, query, key, value, *args, **kwargs):
    if "grad" in name:
        return _results(name, query, [x.new_empty(x.shape) for x in (query, key, value)], 0)
    statistics = [query.new_empty(reference.statistics_shape(query, args[1]), dtype=torch.float32) for _ in range(2)]
    return _results(name, query, [query.new_empty(query.shape), *statistics], 0)


def _save(name, ctx, inputs, output):
    arguments = _named(name, inputs, {})
    shared = ("head_num", "input_layout", "keep_prob", "pre_tockens", "next_tockens", "sparse_mode")
    ctx.options = {option: arguments[option] for option in shared} | {"scale_value": arguments["scale"]}
    saved = {x: arguments[x] for x in ("query", "key", "value", "pse", "atten_mask")}
    saved |= dict(zip(("attention_in", "softmax_max", "softmax_sum"), output, strict=False))
    (saved if name.endswith("v3") else ctx.options)["seed"] = output[4]
    ctx.save_for_backward(*saved.values())
    ctx.op, ctx.saved_names = name.replace("attention", "attention_grad"), list(saved)


def _differentiate(ctx, dy, *_):
    saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
    grads = getattr(torch.ops.npu, ctx.op)(dy=dy, **saved, **ctx.options)[:3]
    return *grads, *[None] * (len(ctx.needs_input_grad) - 3)
