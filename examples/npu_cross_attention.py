"""Preview, on any machine, how a video block's attention would run on an Ascend NPU."""

import torch
import torch.nn.functional as F

import attnpass


def attend(query, key, value, mask=None):
    """On [batch, token, head, feature] tensors."""
    out = F.scaled_dot_product_attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), mask)
    return out.transpose(1, 2).contiguous()


def block(video, text, text_mask):
    video = attend(video, video, video)
    return attend(video, text, text, text_mask[:, None, None, :])


video, text = torch.randn(2, 1024, 4, 64), torch.randn(2, 128, 4, 64)
text_mask = torch.arange(128) < torch.tensor([[40], [7]])

# On the NPU itself: torch.compile(block, backend="attnpass")
report = attnpass.explain(block, target="npu")(video, text, text_mask)
print(report)

own, cross = report.sites
assert (own.kernel, cross.kernel) == ("npu_fusion_attention", "npu_fusion_varlen")
assert "cross_attention_fusion" in cross.rewrites
