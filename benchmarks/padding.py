"""Pretrained encoders on padded batches: python -m benchmarks --only padding"""

import copy
import functools
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

from benchmarks.timing import compiled, race, ratio

MINI_LM, BERT = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"
OPT_IN = {"passes": ["default", "skip_padded_tokens"]}


def batch(count, length, padding):
    """Lengths spread evenly around the mean that gives this share of padding, with one that fills the batch."""
    mean = (count * length * (1 - padding) - length) / (count - 1)
    spread = min(mean - 1, length - mean) * 0.7
    lengths = torch.cat([torch.tensor([length]), torch.linspace(mean - spread, mean + spread, count - 1).round()])
    mask = (torch.arange(length) < lengths[torch.randperm(count), None]).long()
    return torch.randint(1000, 20000, (count, length)) * mask, mask


class Embedder(torch.nn.Module):
    """Mean pooling under the mask, as sentence-transformers does it. Without pooling it returns every position."""

    def __init__(self, model, pools):
        super().__init__()
        self.model, self.pools = model, pools

    def forward(self, ids, mask):
        hidden = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        return pooled(hidden, mask) if self.pools else hidden


def pooled(hidden, mask):
    weights = mask.unsqueeze(-1).to(hidden.dtype)
    return (hidden * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def packed_by_hand(model, ids, mask):
    """A BERT on its real tokens alone, with one SDPA call for each sequence. The mask must pad on the right."""
    is_real, lengths = mask.bool(), mask.sum(1).tolist()
    positions = torch.arange(ids.size(1)).expand_as(ids)[is_real][None]
    x = model.embeddings(ids[is_real][None], torch.zeros_like(positions), positions)
    for layer in model.encoder.layer:
        own = layer.attention.self
        heads = (
            f(x).unflatten(2, (own.num_attention_heads, -1)).transpose(1, 2) for f in (own.query, own.key, own.value)
        )
        pieces = map(F.scaled_dot_product_attention, *(part.split(lengths, 2) for part in heads))
        x = layer.attention.output(torch.cat([piece.transpose(1, 2) for piece in pieces], 1).flatten(2), x)
        x = layer.output(layer.intermediate(x), x)
    return x.new_zeros(*ids.shape, x.size(2)).index_put((is_real,), x[0])


def onnx_runtime(model, inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # which would slow its rivals
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "model.onnx"
        torch.onnx.export(model, inputs, file, input_names=["ids", "mask"], verbose=False)
        session = onnxruntime.InferenceSession(file, options)
    return functools.partial(session.run, None, {"ids": inputs[0].numpy(), "mask": inputs[1].numpy()})


def _row(name, times):
    stock = min(times["eager"], times["Inductor"])
    return {"case": name, **{f"{x} ms": t for x, t in times.items()}, "speed-up": ratio(stock, times["attnpass"])}


def padding():
    """float32 inference. "pooled" has the default passes; "all positions" has `skip_padded_tokens`."""
    for name, count, length in ((MINI_LM, 32, 256), (BERT, 8, 384)):
        model = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False).eval()
        for pools, share in ((True, 0.58), (False, 0.58), (True, 0.0)):
            inputs, embedder = batch(count, length, share), Embedder(model, pools).eval()
            ours = compiled(embedder, "attnpass", options={} if pools else OPT_IN)
            want = embedder(*inputs) * (1 if pools else inputs[1][..., None])
            torch.testing.assert_close(ours(*inputs), want, atol=2e-4, rtol=0)
            stock = compiled(embedder, "inductor")
            rivals = {"eager": embedder, "Inductor": stock, "by hand": functools.partial(packed_by_hand, model)}
            calls = {key: functools.partial(call, *inputs) for key, call in rivals.items()}
            calls |= {"ONNX Runtime": onnx_runtime(embedder, inputs), "attnpass": functools.partial(ours, *inputs)}
            what = f"{'pooled' if pools else 'all positions'}, {share:.0%} padding"
            yield _row(f"{name.partition('/')[2]}, {count} x {length}, {what}", race(calls))


def padded_training():
    """Forward and backward with dropout and `skip_padded_tokens`, at 58% padding."""
    for name, count, length in ((MINI_LM, 32, 256), (BERT, 8, 384)):
        embedder = Embedder(transformers.AutoModel.from_pretrained(name, add_pooling_layer=False), False).train()
        inputs = batch(count, length, 0.58)

        def step(model, inputs=inputs):
            with torch.enable_grad():
                pooled(model(*inputs), inputs[1]).square().mean().backward()
            model.zero_grad()

        rivals = {"eager": embedder, "Inductor": compiled(copy.deepcopy(embedder), "inductor")}
        rivals["attnpass"] = compiled(copy.deepcopy(embedder), "attnpass", options=OPT_IN)
        times = race({key: functools.partial(step, model) for key, model in rivals.items()})
        yield _row(f"{name.partition('/')[2]}, {count} x {length}", times)
