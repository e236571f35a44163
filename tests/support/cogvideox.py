"""A tiny CogVideoX-2B checkpoint in the published layout, with weights that make every part matter."""

import torch
from diffusers import AutoencoderKLCogVideoX, CogVideoXDDIMScheduler, CogVideoXPipeline, CogVideoXTransformer3DModel
from transformers import T5Config, T5EncoderModel

from tests.support.wan import randomise, tiny_tokenizer

PUBLISHED_SCHEDULE = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "clip_sample": False,
    "prediction_type": "v_prediction",
    "timestep_spacing": "trailing",
    "rescale_betas_zero_snr": True,
}


def ddim_scheduler():
    return CogVideoXDDIMScheduler(**PUBLISHED_SCHEDULE, snr_shift_scale=3.0)


def save_tiny_cogvideox(folder, heads=3, head_dim=16):
    torch.manual_seed(0)
    encoder = T5EncoderModel(
        T5Config(vocab_size=128, d_model=24, d_kv=8, d_ff=32, num_layers=1, num_heads=2, feed_forward_proj="gated-gelu")
    )
    transformer = CogVideoXTransformer3DModel(
        heads,
        head_dim,
        time_embed_dim=16,
        text_embed_dim=24,
        num_layers=2,
        sample_width=6,
        sample_height=4,
        sample_frames=9,
    )
    for name, parameter in randomise(transformer).named_parameters():
        if "norm" in name and name.endswith("linear.weight"):
            parameter.data.normal_(0, 0.3)
    vae = AutoencoderKLCogVideoX(block_out_channels=(8, 8, 16, 16), layers_per_block=1, norm_num_groups=2)
    for name, parameter in randomise(vae).named_parameters():
        if "norm" in name and parameter.ndim > 1:
            parameter.data.normal_(0, 0.1)
    vae.decoder.conv_out.conv.weight.data *= 0.5
    CogVideoXPipeline(tiny_tokenizer(), randomise(encoder), vae, transformer, ddim_scheduler()).save_pretrained(folder)
    return folder
