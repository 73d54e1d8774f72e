"""The registry of cases, their two sizes, and inputs that several of them share."""

import torch

CASES = {}
VOCAB = 256


def main_output(out):
    """Return the tensor to compare between two runs of a case."""
    if isinstance(out, torch.Tensor):
        return out
    for field in ("last_hidden_state", "sample"):
        if getattr(out, field, None) is not None:
            return main_output(getattr(out, field))
    return main_output(out[0])


class Size:
    """The dimensions shared by all cases of one size."""

    def __init__(self, name):
        if name not in ("tiny", "bench"):
            raise ValueError(f"size must be 'tiny' or 'bench', not {name!r}")
        self.name = name
        self.heads = self.pick(4, 8)
        self.head_dim = self.pick(16, 64)
        self.width = self.heads * self.head_dim
        self.rope_axes = self.pick((4, 6, 6), (16, 24, 24))
        self.text_dim = self.pick(32, 256)

    def pick(self, tiny, bench):
        return tiny if self.name == "tiny" else bench


def register(name, build, **options):
    def make(size="tiny"):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model, inputs = build(Size(size), **options)
        return model.eval(), inputs

    CASES[name] = make


def register_variants(name, build, implementations=("sdpa", "eager"), **options):
    for impl in implementations:
        register(f"{name}_{impl}", build, impl={"flex": "flex_attention"}.get(impl, impl), **options)


def padding_mask(length, fractions, left=False):
    """An int64 [batch, length] mask in which row i keeps fractions[i] of its tokens."""
    kept = torch.tensor([max(1, round(length * fraction)) for fraction in fractions])
    mask = (torch.arange(length) < kept[:, None]).long()
    return mask.flip(1) if left else mask


def token_ids(batch, length):
    return torch.randint(3, VOCAB, (batch, length))


def text_inputs(layout, length, batch=2):
    """Tokenizer-style inputs. Layouts: no_mask, all_ones, right_padded, left_padded, packed."""
    if layout == "no_mask":
        return {"input_ids": token_ids(batch, length)}
    if layout == "packed":
        documents = [round(length * fraction) for fraction in (0.35, 0.1, 0.25, 0.05)]
        documents.append(length - sum(documents))
        positions = torch.cat([torch.arange(n) for n in documents])
        return {"input_ids": token_ids(batch, length), "position_ids": positions.repeat(batch, 1)}
    fractions = [1.0] * batch if layout == "all_ones" else [1.0, 0.4, 0.7, 0.15][:batch]
    mask = padding_mask(length, fractions, left=layout == "left_padded")
    return {"input_ids": token_ids(batch, length), "attention_mask": mask}
