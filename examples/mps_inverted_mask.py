"""A FlexAttention mask that stock torch.compile refuses on a Mac, because of its `~`. Runs on any machine."""

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attnpass

device = "mps" if torch.backends.mps.is_available() else "cpu"
is_padding = torch.arange(128, device=device) >= 100


def block_causal(batch, head, query, key):
    return (key // 16 <= query // 16) & ~is_padding[key]


mask = create_block_mask(block_causal, None, None, 128, 128, device)
q, k, v = torch.randn(3, 1, 2, 128, 64, device=device)


def attend(q, k, v):
    return flex_attention(q, k, v, block_mask=mask)


report = attnpass.explain(attend, target="mps")(q, k, v)
print(report)
assert "logical_not" in report.sites[0].rewrites

if device == "mps":
    out = torch.compile(attend, backend="attnpass")(q, k, v)
    torch.testing.assert_close(out, attend(q, k, v), atol=1e-4, rtol=0)
    print("The shader gives eager's answer.")
