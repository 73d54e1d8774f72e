"""What the tests need of mindiesd: the laser operator, the padding around it, and `attention_forward`."""

import torch
import torch.nn.functional as F

from tests.lowering.npu.stand_in import device
from tests.lowering.npu.stand_in.reference import require

NO_PADDING = 2**31 - 1
calls = []  # the names of the kernels that ran
_library = torch.library.Library("mindiesd", "DEF")
_library.define(
    "la(Tensor query, Tensor key, Tensor value, Tensor? atten_mask=None, Tensor? alibi_mask=None, "
    "Tensor? drop_mask=None, float scale_value=1.0, int head_num=2, str input_layout='BNSD', float keep_prob=1.0, "
    "int pre_tokens=2147483647, int next_tokens=1, bool is_highPrecision=True) -> (Tensor, Tensor)"
)


def _laser(query, key, value, mask=None, alibi=None, drop=None, scale=1.0, heads=2, layout="", keep=1, pad=0, *_):
    require(query.shape == key.shape, "laser attention needs equal lengths")
    require(query.dtype == torch.float16 and query.size(2) % 256 == 0 and query.size(3) == 128, "laser padding")
    calls.append("ascend_laser_attention")
    query, key, value = map(device.host_view, (query, key, value))
    keys = key.size(2) - (0 if pad == NO_PADDING else pad)
    out = F.scaled_dot_product_attention(query, key[:, :, :keys], value[:, :, :keys], scale=scale).contiguous()
    return device.device_view(query.new_zeros(query.shape[:3])), device.device_view(out)


_library.impl("la", torch.compiler.disable(_laser), "PrivateUse1")
torch.library.register_fake(
    "mindiesd::la", lambda query, *_: (query.new_empty(query.shape[:3]), torch.empty_like(query)), lib=_library
)


def _padded(tensor):
    for dim, step in ((-2, 256), (-1, 128)):
        shape = list(tensor.shape)
        shape[dim] = -shape[dim] % step
        if shape[dim]:
            tensor = torch.cat([tensor, torch.zeros(shape, dtype=tensor.dtype, device=tensor.device)], dim=dim)
    return tensor.contiguous()


def laser_attention(query, key, value, scale, mask=None):
    """On BNSD tensors. It traces to the same operators as mindiesd's wrapper."""
    _, out = torch.ops.mindiesd.la(
        *(_padded(x.to(torch.float16)) for x in (query, key, value)),
        atten_mask=mask,
        scale_value=scale,
        head_num=query.size(1),
        pre_tokens=-key.size(2) % 256 or NO_PADDING,
    )
    return out.to(query.dtype)[:, :, : query.size(2), : query.size(3)]


def attention_forward(query, key, value, *, scale, head_first, opt_mode, op_type, layout):
    require(opt_mode == "manual" and isinstance(scale, float) and query.dtype.itemsize == 2, "mode, scale or dtype")
    operands = [x if head_first else x.transpose(1, 2) for x in (query, key, value)]
    if op_type == "ascend_laser_attention":
        require(layout == "BNSD", "laser attention has one layout")
        out = laser_attention(*operands, scale)
    else:
        calls.append(op_type)
        out = device.device_view(F.scaled_dot_product_attention(*map(device.host_view, operands), scale=scale))
    return out if head_first else out.transpose(1, 2)
