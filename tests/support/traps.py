"""Small attention programs that invite a wrong rewrite. The right answer is whatever eager returns.

A builder returns (function, calls). Run the calls in order on one compiled function, and build afresh for
each run: one case edits its arguments. A docstring names the public report that inspired the case;
"variant" means the same kind of mistake in another program.
"""

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

CASES = {}
B, H, L, D = 2, 2, 8, 16
NEG_INF = float("-inf")
sdpa = F.scaled_dot_product_attention


def case(build):
    def seeded():
        torch.manual_seed(7)
        return build()

    seeded.__name__, seeded.__doc__ = build.__name__, build.__doc__
    CASES[build.__name__] = seeded
    return seeded


def qkv(lq=L, lk=L):
    return torch.randn(B, H, lq, D), torch.randn(B, H, lk, D), torch.randn(B, H, lk, D)


def token_major(heads=H):
    return tuple(torch.randn(B, L, heads, D) for _ in range(3))


def keys_kept(*rows):
    """'1101' strings, one per batch item -> bool mask [B, 1, 1, Lk]."""
    return torch.tensor([[c == "1" for c in r] for r in rows])[:, None, None, :]


def as_bias(keep, fill=NEG_INF):
    return torch.zeros(keep.shape).masked_fill(~keep, fill)


# ---- hand-written attention ------------------------------------------------


@case
def tensor_scale():
    """pytorch#191203: the divisor is a 0-d tensor, and changes between calls."""

    def f(q, k, v, bias, temp):
        return (q @ k.mT / temp + bias).softmax(-1) @ v

    rest = (*qkv(), torch.randn(1, 1, L, L))
    return f, [(*rest, torch.tensor(t)) for t in (3.0, 0.5)]


@case
def key_permuted_in_one_step():
    """pytorch#195320: K goes [B,L,H,D] -> [B,H,D,L] directly; H == L hides it."""

    def f(q, k, v):
        logits = q.transpose(1, 2) @ k.permute(0, 2, 3, 1)
        return (logits * 0.25).softmax(-1) @ v.transpose(1, 2)

    return f, [token_major(heads=L)]


@case
def softmax_over_queries():
    """pytorch#196468: normalising over queries (as slot attention does) is not SDPA."""

    def f(q, k, v):
        return (q @ k.mT / 4.0).softmax(-2) @ v

    return f, [qkv()]


@case
def weights_returned_dropout_off():
    """No single report: weights are an output too, and dropout is switched off."""

    def f(q, k, v):
        w = F.dropout((q @ k.mT / 4.0).softmax(-1), 0.5, training=False)
        return w @ v, w

    return f, [qkv()]


@case
def segment_ids_as_padding_mask():
    """From reading fuse_attention.py: only id 0 is padding, ids 2 and 3 are real."""

    def f(q, k, v, ids):
        q, k, v = (t.permute(0, 2, 1, 3) for t in (q, k, v))
        logits = q @ k.mT / 4.0
        pad = (ids == 0).view(B, 1, 1, L).expand_as(logits)
        return logits.masked_fill(pad, torch.full((), NEG_INF)).softmax(-1) @ v

    ids = torch.tensor([[1, 1, 2, 2, 2, 3, 0, 0], [1, 1, 1, 1, 2, 2, 2, 0]])
    return f, [(*token_major(), ids.float()), (*token_major(), ids)]


@case
def empty_row_handwritten():
    """pytorch#103749: an empty row is NaN with -inf and mean(V) with finfo.min."""

    def f(q, k, v, bias):
        return (q @ k.mT / 4.0 + bias).softmax(-1) @ v

    keep = torch.ones(1, 1, L, L, dtype=torch.bool).tril(-1)
    return f, [(*qkv(), as_bias(keep, x)) for x in (NEG_INF, torch.finfo().min)]


@case
def empty_row_where_finfo_min():
    """pytorch#103749, variant: GPT-2 style where(); left-padded rows give mean(V)."""

    def f(q, k, v, keep, bias):
        logits = q @ k.mT / torch.full((), 4.0)
        logits = torch.where(keep, logits, torch.full((), torch.finfo().min)) + bias
        return F.dropout(logits.softmax(-1), 0.1, training=False) @ v

    keep = torch.ones(L, L, dtype=torch.bool).tril() & keys_kept("00111111", "11111111")
    return f, [(*qkv(), keep, torch.zeros(B, 1, L, L))]


# ---- SDPA with a mask that invites a wrong rewrite -------------------------


@case
def empty_row_sdpa():
    """pytorch#103749, #110213: SDPA gives 0 for False/-inf rows, mean(V) for finfo.min."""
    keep = torch.ones(L, L, dtype=torch.bool).tril() & keys_kept("00111111", "11111111")
    masks = keep, as_bias(keep), as_bias(keep, torch.finfo().min)
    return (lambda q, k, v, m: sdpa(q, k, v, m)), [(*qkv(), m) for m in masks]


@case
def causal_with_cache():
    """pytorch#108108: bottom-right causal equals is_causal=True only when Lq == Lk."""

    def f(q, k, v):
        lq, lk = q.shape[-2], k.shape[-2]
        return sdpa(q, k, v, torch.arange(lk) <= torch.arange(lq)[:, None] + (lk - lq))

    return f, [qkv(8, 8), qkv(3, 8), qkv(1, 9), qkv(8, 5)]


@case
def float_zero_one_mask():
    """diffusers#12116: a float 0/1 mask is a bias. Only a row-constant one is a no-op."""
    m = keys_kept("11100000", "11111100").float()
    masks = torch.ones_like(m), m, torch.zeros_like(m)
    return (lambda q, k, v, m: sdpa(q, k, v, m)), [(*qkv(), m) for m in masks]


@case
def nan_in_padding():
    """pytorch#101967: SDPA leaks NaN from masked K and V; masked_fill only from V."""

    def f(q, k, v, keep):
        by_hand = (q @ k.mT / 4.0).masked_fill(~keep, NEG_INF).softmax(-1) @ v
        return sdpa(q, k, v, keep), by_hand

    keep = keys_kept("11111100", "11111111")
    q, k, v = qkv()

    def dirty(t):
        return t.masked_fill(~keep.mT, float("nan"))

    return f, [(q, dirty(k), v, keep), (q, k, dirty(v), keep)]


@case
def padding_with_holes():
    """diffusers#14114, #14139: equal key counts, different key positions."""
    rows = [("11111000", "11100000"), ("11000111", "10000011"), ("00011111", "00000111")]
    return (lambda q, k, v, m: sdpa(q, k, v, m)), [(*qkv(), keys_kept(*r)) for r in rows]


@case
def mask_buffer_reused():
    """Stale-cache family: same tensor and address, new contents."""

    def f(q, k, v, buf, upcoming):
        out = sdpa(q, k, v, buf)
        buf.copy_(upcoming)
        return out

    buf = keys_kept("11111111", "11111111")
    later = [("11110000", "11000000"), ("01010101", "00001111"), ("11111111", "11111111")]
    return f, [(*qkv(), buf, keys_kept(*r)) for r in later]


# ---- flex_attention on CPU -------------------------------------------------


def _causal(b, h, i, j):
    return j <= i


def _blocks(mod, n):
    return create_block_mask(mod, None, None, n, n, device="cpu")


@case
def flex_logsumexp():
    """transformers#40345: asking for the log-sum-exp on CPU."""

    def f(q, k, v, bm):
        return flex_attention(q, k, v, block_mask=bm, return_lse=True)

    return f, [(*qkv(), _blocks(_causal, L))]


@case
def flex_documents_one_tensor():
    """pytorch#148752: packed documents, with one tensor serving as Q, K and V."""
    doc = torch.tensor([0, 0, 0, 1, 1, 2, 2, 2])

    def f(x, bm):
        return flex_attention(x, x, x, block_mask=bm)

    return f, [(qkv()[0], _blocks(lambda b, h, i, j: doc[i] == doc[j], L))]
