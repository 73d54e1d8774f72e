"""diffusers models."""

import torch
import torch.nn.functional as F

from tests.zoo.common import VOCAB, padding_mask, register, token_ids


def head_fields(s):
    return dict(num_attention_heads=s.heads, attention_head_dim=s.head_dim)


def prompt(s, bench_length, fractions=(0.3, 0.1)):
    """Text embeddings and their mask; by default a prompt and a short negative prompt."""
    length = s.pick(12, bench_length)
    return torch.randn(len(fractions), length, s.text_dim), padding_mask(length, fractions)


def qwen_image(s, fractions):
    from diffusers import QwenImageTransformer2DModel

    model = QwenImageTransformer2DModel(
        **head_fields(s), num_layers=2, joint_attention_dim=s.text_dim, axes_dims_rope=s.rope_axes
    )
    text, mask = prompt(s, 256, fractions)
    batch, side = len(fractions), s.pick(4, 32)
    return model, dict(
        hidden_states=torch.randn(batch, side * side, 64),
        encoder_hidden_states=text,
        encoder_hidden_states_mask=mask,
        timestep=torch.full((batch,), 0.5),
        img_shapes=[[(1, side, side)]] * batch,
    )


def qwen_image21(s, flex):
    """Block-causal layout: text, a condition image, more text, padding, the target image."""
    from diffusers.models.transformers import transformer_qwenimage21 as qwen

    model = qwen.QwenImage21Transformer2DModel(
        **head_fields(s), num_layers=2, context_in_dim=s.text_dim, axes_dims_rope=s.rope_axes
    )
    model.set_attn_processor(qwen.QwenImage21FlexAttnProcessor() if flex else qwen.QwenImage21AttnProcessor())
    side, before, after = s.pick((4, 3, 8), (24, 32, 160))
    slots = side * side // 4
    length = before + slots + after
    image_slots = torch.tensor([False] * before + [True] * slots + [False] * after + [True] * slots)
    return model, dict(
        hidden_states=torch.randn(2, 2 * side * side, 64),
        encoder_hidden_states=torch.randn(2, length, s.text_dim),
        encoder_hidden_states_mask=padding_mask(length, (1.0, 0.7)),
        timestep=torch.full((2,), 0.5),
        img_shapes=[[(1, side, side)] * 2] * 2,
        img_mask=image_slots.repeat(2, 1),
    )


def wan(s):
    from diffusers import WanTransformer3DModel

    model = WanTransformer3DModel(**head_fields(s), num_layers=2, text_dim=s.text_dim, ffn_dim=2 * s.width)
    text, mask = prompt(s, 512, (0.3,))
    side = s.pick(8, 32)
    # The pipeline pads the prompt with zeros and passes no mask.
    return model, dict(
        hidden_states=torch.randn(1, 16, s.pick(2, 8), side, side),
        timestep=torch.tensor([500]),
        encoder_hidden_states=text * mask[..., None],
    )


def flux_inputs(s, text):
    batch, length, _ = text.shape
    axis = torch.arange(float(s.pick(4, 32)))
    positions = F.pad(torch.cartesian_prod(axis, axis), (1, 0))
    return dict(
        hidden_states=torch.randn(batch, len(positions), 64),
        encoder_hidden_states=text,
        timestep=torch.full((batch,), 0.5),
        img_ids=positions,
        txt_ids=torch.zeros(length, 3),
    )


def flux_fields(s):
    return dict(
        head_fields(s), num_layers=1, num_single_layers=1, joint_attention_dim=s.text_dim, axes_dims_rope=s.rope_axes
    )


def flux(s):
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(**flux_fields(s), pooled_projection_dim=32)
    text, _ = prompt(s, 512, (1.0,))
    return model, flux_inputs(s, text) | {"pooled_projections": torch.randn(1, 32)}


def chroma(s, mask_dtype):
    """The pipeline passes a float mask, whose zeros and ones SDPA adds to the scores: nothing is masked out."""
    from diffusers import ChromaTransformer2DModel

    model = ChromaTransformer2DModel(**flux_fields(s), approximator_hidden_dim=64, approximator_layers=1)
    text, mask = prompt(s, 512, (0.3,))
    inputs = flux_inputs(s, text)
    joint_mask = F.pad(mask, (0, inputs["hidden_states"].shape[1]), value=1)
    return model, inputs | {"attention_mask": joint_mask.to(mask_dtype)}


def ltx_inputs(s):
    text, mask = prompt(s, 1024)
    frames, side = s.pick((2, 3), (4, 16))
    return dict(
        hidden_states=torch.randn(2, frames * side * side, 128),
        encoder_hidden_states=text,
        encoder_attention_mask=mask,
        timestep=torch.full((2,), 500.0),
        num_frames=frames,
        height=side,
        width=side,
    )


def ltx(s):
    from diffusers import LTXVideoTransformer3DModel

    model = LTXVideoTransformer3DModel(
        **head_fields(s), num_layers=2, cross_attention_dim=s.width, caption_channels=s.text_dim
    )
    return model, ltx_inputs(s)


def ltx2(s, all_ones):
    """The pipeline replaces padding with learned registers, so the mask it passes is all ones."""
    from diffusers import LTX2VideoTransformer3DModel

    model = LTX2VideoTransformer3DModel(
        **head_fields(s),
        num_layers=2,
        cross_attention_dim=s.width,
        caption_channels=s.text_dim,
        audio_num_attention_heads=s.heads,
        audio_attention_head_dim=s.head_dim // 2,
        audio_cross_attention_dim=s.width // 2,
    )
    inputs, audio_frames = ltx_inputs(s), s.pick(9, 126)
    if all_ones:
        inputs["encoder_attention_mask"].fill_(1)
    return model, inputs | dict(
        audio_hidden_states=torch.randn(2, audio_frames, 128),
        audio_num_frames=audio_frames,
        audio_encoder_hidden_states=torch.randn_like(inputs["encoder_hidden_states"]),
        audio_encoder_attention_mask=inputs["encoder_attention_mask"].clone(),
    )


def cosmos(s):
    from diffusers import CosmosTransformer3DModel

    model = CosmosTransformer3DModel(
        **head_fields(s),
        num_layers=2,
        mlp_ratio=2,
        text_embed_dim=s.text_dim,
        adaln_lora_dim=16,
        max_size=(8, 32, 32),
        concat_padding_mask=False,
    )
    text, mask = prompt(s, 512, (0.3,))
    side = s.pick(8, 32)
    return model, dict(
        hidden_states=torch.randn(1, 16, s.pick(2, 8), side, side),
        timestep=torch.tensor([500]),
        encoder_hidden_states=text,
        attention_mask=mask.bool(),
        fps=30,
    )


def cosmos3(s):
    from diffusers import Cosmos3OmniTransformer

    model = Cosmos3OmniTransformer(
        head_dim=s.head_dim,
        hidden_size=s.width,
        intermediate_size=2 * s.width,
        num_hidden_layers=2,
        num_attention_heads=s.heads,
        num_key_value_heads=2,
        latent_channel=16,
        latent_patch_size=1,
        patch_latent_dim=16,
        rope_axes_dim=[n // 2 for n in s.rope_axes],
        vocab_size=VOCAB,
    )
    text_length, side = s.pick((6, 4), (256, 40))
    length = text_length + side * side
    vision = torch.arange(text_length, length)
    return model, dict(
        input_ids=token_ids(1, text_length)[0],
        text_indexes=torch.arange(text_length),
        position_ids=torch.arange(length).repeat(3, 1),
        und_len=text_length,
        sequence_length=length,
        vision_tokens=[torch.randn(1, 16, 1, side, side)],
        vision_token_shapes=[(1, side, side)],
        vision_sequence_indexes=vision,
        vision_mse_loss_indexes=vision.clone(),
        vision_timesteps=torch.ones(side * side),
        vision_noisy_frame_indexes=[torch.tensor([0])],
    )


def hunyuan_video(s):
    from diffusers import HunyuanVideoTransformer3DModel

    model = HunyuanVideoTransformer3DModel(
        **head_fields(s),
        num_layers=1,
        num_single_layers=1,
        num_refiner_layers=1,
        text_embed_dim=s.text_dim,
        pooled_projection_dim=32,
        rope_axes_dim=s.rope_axes,
    )
    text, mask = prompt(s, 256, (0.3,))
    side = s.pick(8, 32)
    return model, dict(
        hidden_states=torch.randn(1, 16, s.pick(2, 7), side, side),
        timestep=torch.tensor([500.0]),
        encoder_hidden_states=text,
        encoder_attention_mask=mask.float(),
        pooled_projections=torch.randn(1, 32),
        guidance=torch.tensor([6000.0]),
    )


def pixart(s):
    from diffusers import PixArtTransformer2DModel

    side = s.pick(8, 64)
    model = PixArtTransformer2DModel(
        **head_fields(s), num_layers=2, cross_attention_dim=s.width, caption_channels=s.text_dim, sample_size=side
    )
    text, mask = prompt(s, 300)
    return model, dict(
        hidden_states=torch.randn(2, 4, side, side),
        encoder_hidden_states=text,
        encoder_attention_mask=mask,
        timestep=torch.tensor([500, 500]),
        added_cond_kwargs={"resolution": None, "aspect_ratio": None},
    )


def sana(s):
    """Self-attention is linear (two matmuls, no softmax); cross-attention has a -10000 bias."""
    from diffusers import SanaTransformer2DModel

    side = s.pick(4, 32)
    model = SanaTransformer2DModel(
        **head_fields(s),
        num_layers=2,
        num_cross_attention_heads=s.heads,
        cross_attention_head_dim=s.head_dim,
        cross_attention_dim=s.width,
        caption_channels=s.text_dim,
        sample_size=side,
    )
    text, mask = prompt(s, 300)
    return model, dict(
        hidden_states=torch.randn(2, 32, side, side),
        encoder_hidden_states=text,
        encoder_attention_mask=mask,
        timestep=torch.tensor([500.0, 500.0]),
    )


register("qwen_image_all_ones", qwen_image, fractions=(1.0,))
register("qwen_image_padded", qwen_image, fractions=(0.6, 0.1))
register("qwen_image21_segments", qwen_image21, flex=False)
register("qwen_image21_flex", qwen_image21, flex=True)
register("wan", wan)
register("flux", flux)
register("chroma_bool_mask", chroma, mask_dtype=torch.bool)
register("chroma_float_mask", chroma, mask_dtype=torch.float32)
register("ltx", ltx)
register("ltx2_all_ones", ltx2, all_ones=True)
register("ltx2_padded", ltx2, all_ones=False)
register("cosmos", cosmos)
register("cosmos3", cosmos3)
register("hunyuan_video", hunyuan_video)
register("pixart", pixart)
register("sana", sana)
