"""Models made of torch.nn alone."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from tests.zoo.common import VOCAB, padding_mask, register, token_ids


def torch_encoder(s, causal=False, nested=False):
    layer = nn.TransformerEncoderLayer(s.width, s.heads, 2 * s.width, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=nested)
    length = s.pick(24, 512)
    inputs = {"src": torch.randn(4, length, s.width)}
    if causal:
        return model, inputs | {"mask": nn.Transformer.generate_square_subsequent_mask(length)}
    return model, inputs | {"src_key_padding_mask": padding_mask(length, (1.0, 0.4, 0.7, 0.15)) == 0}


def torch_multihead(s):
    """need_weights defaults to True, so this is bmm-softmax-bmm and the weights are returned."""
    length = s.pick(24, 512)
    x = torch.randn(4, length, s.width)
    ignored = padding_mask(length, (1.0, 0.4, 0.7, 0.15)) == 0
    model = nn.MultiheadAttention(s.width, s.heads, batch_first=True)
    return model, dict(query=x, key=x, value=x, key_padding_mask=ignored)


class NanoGPTBlock(nn.Module):
    """Hand-written attention with a lower-triangular buffer that is longer than the input."""

    def __init__(self, width, heads, block_size):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.dropout = nn.Dropout(0.1)
        self.proj = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.register_buffer("bias", torch.tril(torch.ones(block_size, block_size)).view(1, 1, block_size, block_size))

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = (
            part.view(batch, length, self.heads, -1).transpose(1, 2)
            for part in self.qkv(self.norm(x)).split(width, dim=2)
        )
        scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        scores = scores.masked_fill(self.bias[:, :, :length, :length] == 0, float("-inf"))
        mixed = self.dropout(F.softmax(scores, dim=-1)) @ v
        x = x + self.proj(mixed.transpose(1, 2).contiguous().view(batch, length, width))
        return x + self.mlp(x)


def nanogpt(s):
    block = partial(NanoGPTBlock, s.width, s.heads, block_size=s.pick(32, 2048))
    return nn.Sequential(nn.Embedding(VOCAB, s.width), block(), block()), {"input": token_ids(2, s.pick(24, 1024))}


register("torch_encoder_padded", torch_encoder)
register("torch_encoder_padded_nested", torch_encoder, nested=True)
register("torch_encoder_causal", torch_encoder, causal=True)
register("torch_multihead_padded", torch_multihead)
register("nanogpt", nanogpt)
