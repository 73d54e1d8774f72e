"""An "npu" device whose tensors live in host memory and are computed by the CPU's kernels. It counts host syncs."""

import collections
import functools

import torch
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
counts = collections.Counter()
_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_READS_VALUES = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2}
_library, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")


def install():
    _setup_privateuseone_for_python_backend("npu")
    torch.npu.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    _library.fallback(torch.compiler.disable(_run_on_host), "PrivateUse1")
    _aten.impl("convolution_overrideable", functools.partial(_run_on_host, aten.convolution.default), "PrivateUse1")
    _library.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    _aten.impl("scaled_dot_product_attention", _autocast_attention, "AutocastPrivateUse1")
    # A fallback written in Python cannot run under fake tensors, as torch.tensor(device="npu") would make it.
    torch._C._set_only_lift_cpu_tensors(True)


def _autocast_attention(*args, **kwargs):
    dtype = torch.get_autocast_dtype("npu")
    args = [x.to(dtype) if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in args]
    with torch.autocast("npu", enabled=False):
        return aten.scaled_dot_product_attention(*args, **kwargs)


def _relabelled(tensor, device):
    """The same bytes on another device."""
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(device), memory.nbytes())
    storage._keeps_alive = memory
    on_host = device == "cpu"
    result = torch.empty(0, dtype=tensor.dtype) if on_host else torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNELS, result, storage, *geometry)


def host_view(value):
    if isinstance(value, torch.Tensor) and value.device.type == "npu":
        return _relabelled(value, "cpu")
    return torch.device("cpu") if isinstance(value, torch.device) else value


def device_view(value):
    return _relabelled(value, "npu:0") if isinstance(value, torch.Tensor) else value


def _become(tensor, contents):
    return aten.set_.source_Tensor.redispatch(_CPU_KERNELS, tensor, device_view(contents))


def _run_on_host(op, *args, **kwargs):
    if op.is_view or op.overloadpacket in (aten._unsafe_view, aten.set_):
        return op.redispatch(_CPU_KERNELS, *args, **kwargs)
    if op is aten._copy_from.default:
        source, target = args[:2]
        counts["syncs"] += target.device.type == "cpu"
        host_view(target).copy_(host_view(source))
        return target
    if op is aten.resize_.default:
        return _become(args[0], torch.empty(args[1], dtype=args[0].dtype))
    counts["syncs"] += op.overloadpacket in _READS_VALUES
    # The host cannot grow memory that it only views, so an empty out argument gets a tensor of its own.
    outs = {x.name for x in op._schema.arguments if x.is_out}
    grown = {name: torch.empty(0, dtype=kwargs[name].dtype) for name in outs if kwargs[name].numel() == 0}
    host_args, host_kwargs = tree_map(host_view, args), tree_map(host_view, kwargs) | grown
    # A scalar operand arrives as a Python number, which only the overload packet takes in the place of a tensor.
    has_scalar = any(
        isinstance(x, int | float) and str(y.type) == "Tensor" for x, y in zip(args, op._schema.arguments, strict=False)
    )
    result = (op.overloadpacket if has_scalar else op)(*host_args, **host_kwargs)
    for name, contents in grown.items():
        _become(kwargs[name], contents)
    pairs = zip([*host_args, *host_kwargs.values()], [*args, *kwargs.values()], strict=True)
    given = {id(host): original for host, original in pairs if isinstance(original, torch.Tensor)}
    return tree_map(lambda x: given[id(x)] if id(x) in given else device_view(x), result)
