"""transformers models. A case's suffix names its attention implementation."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.zoo.common import VOCAB, register_variants, text_inputs, token_ids


def transformers_model(model_type, impl, head="AutoModel", **fields):
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **fields)
    return getattr(transformers, head).from_config(config, attn_implementation=impl)


def common_fields(s):
    return dict(
        vocab_size=VOCAB,
        hidden_size=s.width,
        intermediate_size=2 * s.width,
        num_hidden_layers=2,
        num_attention_heads=s.heads,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
    )


def decoder_fields(s):
    return dict(
        common_fields(s),
        num_key_value_heads=s.heads // s.pick(2, 4),
        head_dim=s.head_dim,
        max_position_embeddings=8192,
    )


def bert(s, impl, layout, **extra_inputs):
    model = transformers_model("bert", impl, **common_fields(s))
    return model, text_inputs(layout, s.pick(24, 512), batch=4) | extra_inputs


def distilbert(s, impl):
    model = transformers_model(
        "distilbert", impl, vocab_size=VOCAB, dim=s.width, hidden_dim=2 * s.width, n_layers=2, n_heads=s.heads
    )
    return model, text_inputs("right_padded", s.pick(24, 512), batch=4)


def modernbert(s, impl):
    model = transformers_model(
        "modernbert",
        impl,
        **common_fields(s),
        cls_token_id=1,
        sep_token_id=2,
        local_attention=s.pick(8, 128),
        layer_types=["full_attention", "sliding_attention"],
    )
    return model, text_inputs("right_padded", s.pick(24, 1024))


def esmc_chains(s, impl):
    """Bidirectional packed documents. The mask is built under four nested torch.vmap calls."""
    model = transformers_model("esmc", impl, **common_fields(s))
    inputs = text_inputs("packed", s.pick(24, 2048), batch=1)
    return model, {"input_ids": inputs["input_ids"], "sequence_id": (inputs["position_ids"] == 0).cumsum(-1) - 1}


def gpt2(s, impl, layout):
    model = transformers_model(
        "gpt2", impl, vocab_size=VOCAB, n_embd=s.width, n_layer=2, n_head=s.heads, bos_token_id=1, eos_token_id=2
    )
    return model, text_inputs(layout, s.pick(24, 1024))


def llama(s, impl, layout, **extra_inputs):
    model = transformers_model("llama", impl, **decoder_fields(s))
    if layout.endswith("padded"):
        return model, text_inputs(layout, s.pick(24, 1024)) | extra_inputs
    return model, text_inputs(layout, s.pick(24, 2048), batch=1) | extra_inputs


class StaticCacheStep(nn.Module):
    """One step against a static cache, rewound first so that every call gives the same result."""

    def __init__(self, model, cache, position):
        super().__init__()
        self.model, self.cache, self.position = model, cache, position

    def forward(self, **inputs):
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(self.position)
        return self.model(**inputs, past_key_values=self.cache, use_cache=True).last_hidden_state


def llama_static_cache_decode(s, impl):
    from transformers import StaticCache

    model = transformers_model("llama", impl, **decoder_fields(s)).eval()
    prompt_length = s.pick(12, 512)
    prompt = text_inputs("left_padded", prompt_length)
    cache = StaticCache(config=model.config, max_cache_len=s.pick(32, 4096))
    with torch.no_grad():
        model(**prompt, past_key_values=cache, use_cache=True)
    step = {"input_ids": token_ids(2, 1), "attention_mask": F.pad(prompt["attention_mask"], (0, 1), value=1)}
    return StaticCacheStep(model, cache, prompt_length), step


def windowed_decoder(s, impl, model_type, layout, **fields):
    if model_type != "mistral":
        fields["layer_types"] = ["sliding_attention", "full_attention"]
    model = transformers_model(model_type, impl, **decoder_fields(s), sliding_window=s.pick(8, 256), **fields)
    if layout == "no_mask":
        return model, text_inputs(layout, s.pick(24, 2048), batch=1)
    return model, text_inputs(layout, s.pick(24, 1024))


def bloom(s, impl):
    model = transformers_model("bloom", impl, vocab_size=VOCAB, hidden_size=s.width, n_layer=2, n_head=s.heads)
    return model, text_inputs("left_padded", s.pick(24, 1024))


def seq2seq_fields(s):
    return dict(
        vocab_size=VOCAB,
        d_model=s.width,
        encoder_layers=2,
        decoder_layers=2,
        encoder_attention_heads=s.heads,
        decoder_attention_heads=s.heads,
        encoder_ffn_dim=2 * s.width,
        decoder_ffn_dim=2 * s.width,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
    )


def seq2seq_inputs(s):
    return text_inputs("right_padded", s.pick(24, 512), batch=4) | {"decoder_input_ids": token_ids(4, s.pick(10, 128))}


def t5(s, impl):
    model = transformers_model(
        "t5",
        impl,
        vocab_size=VOCAB,
        d_model=s.width,
        d_kv=s.head_dim,
        d_ff=2 * s.width,
        num_layers=2,
        num_heads=s.heads,
    )
    return model, seq2seq_inputs(s)


def bart(s, impl):
    return transformers_model("bart", impl, **seq2seq_fields(s)), seq2seq_inputs(s)


def whisper(s, impl):
    frames = s.pick(30, 1500)
    model = transformers_model("whisper", impl, **seq2seq_fields(s), max_source_positions=frames)
    return model, {"input_features": torch.randn(1, 80, 2 * frames), "decoder_input_ids": token_ids(1, s.pick(10, 128))}


def vit(s, impl):
    side = s.pick(64, 384)
    model = transformers_model(
        "vit",
        impl,
        hidden_size=s.width,
        intermediate_size=2 * s.width,
        num_hidden_layers=2,
        num_attention_heads=s.heads,
        image_size=side,
    )
    return model, {"pixel_values": torch.randn(2, 3, side, side)}


WITH_FLEX = ("sdpa", "eager", "flex")
register_variants("bert_all_ones", bert, layout="all_ones")
register_variants("bert_padded", bert, WITH_FLEX, layout="right_padded")
register_variants("bert_returns_weights", bert, ["eager"], layout="right_padded", output_attentions=True)
register_variants("distilbert_padded", distilbert)
register_variants("modernbert_padded", modernbert)
register_variants("esmc_chains", esmc_chains)
register_variants("gpt2_all_ones", gpt2, layout="all_ones")
register_variants("gpt2_left_padded", gpt2, layout="left_padded")
register_variants("llama_no_mask", llama, WITH_FLEX, layout="no_mask")
register_variants("llama_no_mask_no_cache", llama, ["sdpa"], layout="no_mask", use_cache=False)
register_variants("llama_all_ones", llama, layout="all_ones")
register_variants("llama_left_padded", llama, WITH_FLEX, layout="left_padded")
register_variants("llama_right_padded", llama, layout="right_padded")
# transformers looks for document boundaries only when there is neither a cache nor a mask.
register_variants("llama_packed", llama, WITH_FLEX, layout="packed", use_cache=False)
register_variants("llama_static_cache_decode", llama_static_cache_decode)
register_variants("mistral_window", windowed_decoder, model_type="mistral", layout="no_mask")
register_variants("mistral_window_left_padded", windowed_decoder, model_type="mistral", layout="left_padded")
register_variants("gemma2_softcap", windowed_decoder, ["eager", "flex"], model_type="gemma2", layout="no_mask")
register_variants("gemma3_left_padded", windowed_decoder, model_type="gemma3_text", layout="left_padded")
register_variants(
    "gemma3_bidirectional",
    windowed_decoder,
    model_type="gemma3_text",
    layout="right_padded",
    use_bidirectional_attention=True,
)
register_variants(
    "gpt_oss_sinks",
    windowed_decoder,
    ["eager"],
    model_type="gpt_oss",
    layout="left_padded",
    num_local_experts=2,
    num_experts_per_tok=1,
)
register_variants("bloom_alibi", bloom, ["eager"])
register_variants("t5_padded", t5)
register_variants("bart_padded", bart)
register_variants("whisper", whisper)
register_variants("vit", vit)
