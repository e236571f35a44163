"""A tiny Wan checkpoint in the published layout, with weights that make every part matter."""

import string

import torch
from diffusers import (
    AutoencoderKLWan,
    DPMSolverMultistepScheduler,
    WanPipeline,
    WanTransformer3DModel,
    WanVACEPipeline,
    WanVACETransformer3DModel,
)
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


def save_tiny_wan(folder, heads=3, head_dim=32, vae_blocks=1, vace=False, vae_width=8):
    torch.manual_seed(0)
    encoder = UMT5EncoderModel(UMT5Config(vocab_size=128, d_model=24, d_kv=8, d_ff=32, num_layers=1, num_heads=2))
    shape = {
        "num_attention_heads": heads,
        "attention_head_dim": head_dim,
        "text_dim": 24,
        "freq_dim": 32,
        "ffn_dim": 128,
    }
    if vace:
        transformer = WanVACETransformer3DModel(**shape, num_layers=4, vace_layers=[0, 2, 3])
    else:
        transformer = WanTransformer3DModel(**shape, num_layers=2)
    vae = AutoencoderKLWan(base_dim=vae_width, num_res_blocks=vae_blocks)
    randomise(vae).decoder.conv_out.weight.data *= 0.5
    parts = tiny_tokenizer(), randomise(encoder), vae, flow_scheduler(), randomise(transformer)
    (WanVACEPipeline if vace else WanPipeline)(*parts).save_pretrained(folder)
    return folder
