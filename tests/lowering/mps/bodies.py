"""Runs one mod body, as torch's generator translates it, on many values at once."""

import torch
from torch._inductor.codegen import metal_flex_attention_template as generator
from torch._subclasses.fake_tensor import FakeTensorMode

from attnpass.compat import mps as compat_mps
from attnpass.lowering.mps.captures import LIMBS, Form, Numbers
from attnpass.lowering.mps.legalise import legalise
from tests.lowering.mps.metal import DEVICE, compile_shader

LANES = 32
_KERNEL = """
#include <metal_stdlib>
#include <c10/metal/utils.h>
using namespace metal;
kernel void apply(device float* out [[buffer(0)]], {buffers}
    uint3 group [[threadgroup_position_in_grid]], uint lane [[thread_index_in_threadgroup]]) {{
  int b_idx = 0, h_idx = 0, m_idx = lane, n_idx = 0;
  float score_val = 0;
  {code}
  out[lane] = score_val;
}}
"""


class Body:
    """`function(lane, *tensors)` as a score_mod, for tensors like `examples`. Raises Declined if it is not legal."""

    def __init__(self, function, *examples):
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            fakes = [mode.from_tensor(x.to(DEVICE)) for x in examples]
            scalars = [torch.zeros((), dtype=dtype, device=DEVICE) for dtype in (torch.float32, *[torch.int32] * 4)]
            traced = compat_mps.trace_decomposed(lambda *args: function(args[3], *args[5:]), [*scalars, *fakes])
        self.legal = legalise(traced, (1, 1, LANES, 1), fakes, Numbers(guarding=False))
        self.rewrites = self.legal.rewrites

    def _captures(self, tensors):
        given = [(tensors[capture.position].to(DEVICE), capture.form) for capture in self.legal.captures]
        return [LIMBS(x) if form & Form.LIMBS else x for x, form in given]

    def in_shader(self, *tensors):
        captures = self._captures(tensors)
        described = [generator._CapturedBuf(f"in{n}", x.shape, x.stride(), x.dtype) for n, x in enumerate(captures)]
        names = ["score_val", "b_idx", "h_idx", "m_idx", "n_idx"]
        code = generator._compile_subgraph_to_metal(self.legal.body, names, described, "score_val", "t")
        buffers = "".join(
            f"constant {generator.CAPTURE_DTYPE_MAP[x.dtype]}* {x.name} [[buffer({n + 1})]], "
            for n, x in enumerate(described)
        )
        out = torch.empty(LANES, device=DEVICE)
        shader = compile_shader(_KERNEL.format(buffers=buffers, code=code))
        shader.apply(out, *captures, threads=[LANES, 1, 1], group_size=[LANES, 1, 1])
        return out.cpu()

    def in_torch(self, *tensors):
        """A legal body must also stay right for code generators other than Metal's."""
        zero, lanes = torch.zeros((), dtype=torch.int32, device=DEVICE), torch.arange(LANES, device=DEVICE).int()
        return self.legal.body(zero.float(), zero, zero, lanes, zero, *self._captures(tensors)).expand(LANES).cpu()
