"""A pass of your own: give causal attention a sliding window and four sink tokens, without editing the model."""

import torch
import torch.nn.functional as F

import attnpass

WINDOW, SINKS = 64, 4


@attnpass.register_pass
def streaming(attention):
    """Keep only the first and the most recent keys."""
    if attention.causal:
        cached = attention.keys - attention.queries
        attention.keep_where(lambda batch, head, query, key: (query + cached - key < WINDOW) | (key < SINKS))


def model(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


inputs = torch.randn(3, 1, 2, 512, 32)
options = {"passes": ["default", "streaming"]}  # it changes values, so it runs only when it is listed
report = attnpass.explain(model, **options)(*inputs)
print(report)
assert report.sites[0].rewrites == ["streaming"]

query, key = torch.arange(512)[:, None], torch.arange(512)
by_hand = F.scaled_dot_product_attention(*inputs, (key <= query) & ((query - key < WINDOW) | (key < SINKS)))
torch.testing.assert_close(torch.compile(model, backend="attnpass", options=options)(*inputs), by_hand)
print("The result equals that of the same mask written by hand.")
