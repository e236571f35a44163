"""A tiny checkpoint of each kind of Wan model in the published layout, with weights that make every part matter."""

import json
import string

import numpy as np
import torch
from diffusers import (
    AnyFlowPipeline,
    AnyFlowTransformer3DModel,
    AutoencoderKLWan,
    DPMSolverMultistepScheduler,
    FlowMapEulerDiscreteScheduler,
    UniPCMultistepScheduler,
    WanImageToVideoPipeline,
    WanPipeline,
    WanTransformer3DModel,
    WanVACEPipeline,
    WanVACETransformer3DModel,
)
from PIL import Image
from tokenizers import Tokenizer, models, processors
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

SETTINGS = {"size": (48, 32), "frames": 9, "steps": 10, "negative_prompt": "dull, blurred, still and badly drawn"}


def randomise(module):
    """Default initialisation leaves norms at 1 and biases near 0, which would hide a swapped or missing one."""
    for name, parameter in module.named_parameters():
        if "norm" in name and not name.endswith("bias"):
            parameter.data.normal_(1, 0.3)
        elif parameter.ndim == 1 or "table" in name:
            parameter.data.normal_(0, 0.2)
        else:
            parameter.data.normal_(0, parameter[0].numel() ** -0.5)
    return module.eval()


def tiny_tokenizer():
    """One token per character, so that a test can count them."""
    pieces = ["<pad>", "</s>", "<unk>", *string.printable]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], unk_token="<unk>"))
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>")


def flow_scheduler(algorithm="dpmsolver++"):
    return DPMSolverMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0, algorithm_type=algorithm
    )


def hub_scheduler(shift):
    return UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift)


def tiny_photo(width=48, height=32, seed=0):
    """A PIL image in which every pixel differs."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def save_tiny_wan(folder, heads=3, head_dim=32, vae_blocks=1, vace=False, vae_width=8):
    torch.manual_seed(0)
    encoder = _text_encoder()
    shape = _shape(heads, head_dim)
    if vace:
        transformer = WanVACETransformer3DModel(**shape, num_layers=4, vace_layers=[0, 2, 3])
    else:
        transformer = WanTransformer3DModel(**shape, num_layers=2)
    vae = _vae(base_dim=vae_width, num_res_blocks=vae_blocks)
    parts = tiny_tokenizer(), randomise(encoder), vae, flow_scheduler(), randomise(transformer)
    (WanVACEPipeline if vace else WanPipeline)(*parts).save_pretrained(folder)
    return folder


def save_tiny_a14b(folder, heads=3, head_dim=32, from_image=False):
    """Two experts, with the boundary and the shift that the hub's folders state."""
    torch.manual_seed(0)
    shape = _shape(heads, head_dim) | {"num_layers": 2, "in_channels": 36 if from_image else 16}
    pipeline = (WanImageToVideoPipeline if from_image else WanPipeline)(
        **_shared_parts(_vae()),
        scheduler=hub_scheduler(3.0),
        transformer=randomise(WanTransformer3DModel(**shape)),
        transformer_2=randomise(WanTransformer3DModel(**shape)),
        boundary_ratio=0.9 if from_image else 0.875,
    )
    pipeline.save_pretrained(folder)
    return folder


def save_tiny_5b(folder, heads=3, head_dim=32, vae_width=8):
    """Its sides are multiples of 32, so open it at a size such as 96x64."""
    torch.manual_seed(0)
    vae = _vae(
        base_dim=vae_width,
        decoder_base_dim=2 * vae_width,
        z_dim=48,
        in_channels=12,
        out_channels=12,
        is_residual=True,
        patch_size=2,
        scale_factor_spatial=16,
        latents_mean=(0.3 * torch.randn(48)).tolist(),
        latents_std=(0.5 + torch.rand(48)).tolist(),
    )
    transformer = WanTransformer3DModel(**_shape(heads, head_dim), num_layers=2, in_channels=48, out_channels=48)
    pipeline = WanPipeline(
        **_shared_parts(vae), scheduler=hub_scheduler(5.0), transformer=randomise(transformer), expand_timesteps=True
    )
    pipeline.save_pretrained(folder)
    edit_json(folder / "vae" / "config.json", clip_output=False)  # The hub's has this key, which diffusers ignores.
    return folder


def save_tiny_anyflow(folder, heads=3, head_dim=32, **config):
    torch.manual_seed(0)
    transformer = randomise(AnyFlowTransformer3DModel(**_shape(heads, head_dim), num_layers=2, **config))
    scheduler = FlowMapEulerDiscreteScheduler(shift=5.0)
    AnyFlowPipeline(**_shared_parts(_vae()), scheduler=scheduler, transformer=transformer).save_pretrained(folder)
    return folder


def save_tiny_fastwan(folder, heads=3, head_dim=32):
    """It differs from Wan only in the pipeline that it names, which diffusers does not have."""
    save_tiny_wan(folder, heads, head_dim)
    edit_json(folder / "model_index.json", _class_name="WanDMDPipeline")
    return folder


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def _shape(heads, head_dim):
    return {
        "num_attention_heads": heads,
        "attention_head_dim": head_dim,
        "text_dim": 24,
        "freq_dim": 32,
        "ffn_dim": 128,
    }


def _text_encoder():
    return UMT5EncoderModel(UMT5Config(vocab_size=128, d_model=24, d_kv=8, d_ff=32, num_layers=1, num_heads=2))


def _vae(base_dim=8, num_res_blocks=1, **config):
    vae = randomise(AutoencoderKLWan(base_dim=base_dim, num_res_blocks=num_res_blocks, **config))
    vae.decoder.conv_out.weight.data *= 0.5
    return vae


def _shared_parts(vae):
    return {"tokenizer": tiny_tokenizer(), "text_encoder": randomise(_text_encoder()), "vae": vae}
