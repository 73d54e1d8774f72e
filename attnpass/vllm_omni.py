"""A plugin for vllm-omni, which compiles nothing on the NPU. ATTNPASS_VLLM_OMNI=1 makes its SDPA backend ours."""

import os
from typing import Any

from torch import Tensor

from attnpass.entry.sdpa import scaled_dot_product_attention

SWITCH = "ATTNPASS_VLLM_OMNI"


def register() -> None:
    """vllm-omni calls this in each of its processes, whenever attnpass is installed."""
    if os.environ.get(SWITCH, "0") in ("", "0"):
        return
    from vllm_omni.diffusion.attention.backends import registry, sdpa

    class Implementation(sdpa.SDPAImpl):
        def forward(self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any = None) -> Tensor:
            """On [batch, token, head, feature]. A mask of two dimensions says which keys are real."""
            mask = getattr(attn_metadata, "attn_mask", None)
            if mask is not None and mask.shape == (query.size(0), key.size(1)):
                mask = mask.bool()[:, None, None]
            heads = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
            out = scaled_dot_product_attention(
                *heads, mask, 0.0, self.causal, scale=self.softmax_scale, enable_gqa=True
            )
            return out.transpose(1, 2)

    class Backend(sdpa.SDPABackend):
        @staticmethod
        def get_impl_cls() -> type:
            return Implementation

    globals()["Backend"] = Backend  # vllm-omni finds a backend by its dotted name
    registry.register_diffusion_backend(registry.DiffusionAttentionBackendEnum.TORCH_SDPA, f"{__name__}.Backend")
