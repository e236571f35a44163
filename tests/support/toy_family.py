"""A whole model family in one module, small enough to read. docs/adding-a-model.md walks through it.

It differs from Wan wherever a family can. The transformer has only self-attention, and sees the prompt as one vector.
The VAE does not compress time, and a token covers 4 by 4 pixels. The noise levels follow a cosine, with no shift.
"""

import json
import math
from typing import NamedTuple

import torch
from diffusers import ConfigMixin, DPMSolverMultistepScheduler, ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import nn
from torch.nn import functional as F
from transformers import T5Config, T5EncoderModel

from gears_engine import Settings
from gears_engine.models.arithmetic import Tokens, apply_layer, layer_of
from gears_engine.models.backbone import DecodeMode
from gears_engine.models.base_backbone import BaseBackbone
from gears_engine.models.block_stack import BlockStack
from gears_engine.models.spec import Family, ModelSpec
from gears_engine.models.stock import Stock
from gears_engine.sampling.schedule import Schedule
from gears_engine.weights.stored_model import Networks
from gears_kernels.attention import query_gain
from gears_kernels.linear import Layer
from tests.support.wan import randomise, tiny_tokenizer

CHANNELS = 4
TEXT_TOKENS = 96
TEXT_WIDTH = 24


# The networks, as a library would supply them.


class ToyBlock(nn.Module):
    def __init__(self, heads, head_dim):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(heads * head_dim, 3 * heads * head_dim)
        self.out = nn.Linear(heads * head_dim, heads * head_dim)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v)
        return x + self.out(attended.transpose(1, 2).flatten(2))


class ToyTransformer(ModelMixin, ConfigMixin):
    @register_to_config
    def __init__(self, heads=2, head_dim=64, depth=2):
        super().__init__()
        width = heads * head_dim
        self.patch_in = nn.Conv3d(CHANNELS, width, kernel_size=(1, 2, 2), stride=(1, 2, 2))
        self.text_in = nn.Linear(TEXT_WIDTH, width)
        self.time_in = nn.Linear(1, width)
        self.blocks = nn.ModuleList(ToyBlock(heads, head_dim) for _ in range(depth))
        self.patch_out = nn.Linear(width, 2 * 2 * CHANNELS)

    def forward(self, latent, timesteps, text):
        patches = self.patch_in(latent)
        time = (timesteps[:, None] / 1000).to(latent.dtype)
        condition = self.text_in(text.sum(1).tanh()) + self.time_in(time)
        x = patches.flatten(2).transpose(1, 2) + condition[:, None]
        for block in self.blocks:
            x = block(x)
        predicted = self.patch_out(x).view(len(x), *patches.shape[2:], 2, 2, CHANNELS)
        return predicted.permute(0, 6, 1, 2, 4, 3, 5).reshape(latent.shape)


class ToyVae(ModelMixin, ConfigMixin):
    @register_to_config
    def __init__(self, upscale=2):
        super().__init__()
        self.to_pixels = nn.Conv3d(CHANNELS, 3, kernel_size=1)

    def decode(self, latent):
        upscale = self.config.upscale
        return F.interpolate(self.to_pixels(latent).tanh(), scale_factor=(1, upscale, upscale))


# The engine's own forward pass.


class Block(NamedTuple):
    qkv: Layer
    out: Layer


class ToyStack(BlockStack):
    fp8_layers = ("qkv", "out")

    def __init__(self, module, ops):
        blocks = [Block(layer_of(block.qkv), layer_of(block.out)) for block in module.blocks]
        super().__init__(blocks, module.patch_in, layer_of(module.patch_out), ops)
        self.text_in = layer_of(module.text_in)
        self.time_in = layer_of(module.time_in)
        self.heads = module.config.heads


class ToyDenoiser:
    variants = (None,)

    def __init__(self, stack, slots, branches):
        self._stack = stack
        self._texts = torch.zeros(branches, slots, stack.width, dtype=stack.dtype, device=stack.device)

    def time_row(self, timestep, next_timestep):
        return int(timestep)

    def assign(self, slot, texts, image=None):
        for branch, text in enumerate(texts):
            self._texts[branch, slot] = text

    def __call__(self, latents, timesteps, slots, variant, branches):
        stack = self._stack
        time = apply_layer(stack.time_in, (timesteps[:, None] / 1000).to(stack.dtype))
        conditions = self._texts[:branches, slots] + time
        x = (stack.embed(latents) + conditions[:, :, None]).flatten(0, 1)
        for arithmetic, block in zip(stack.arithmetic, stack.each_block(), strict=True):
            projected, _ = arithmetic.linear(Tokens(x), block.qkv)
            qkv = projected.unflatten(-1, (3, stack.heads, -1))
            qkv[:, :, 0] *= query_gain(qkv.shape[-1])
            update, _ = arithmetic.linear(arithmetic.attend_normed(qkv), block.out)
            x = x + update
        return apply_layer(stack.patch_out, x).view(branches, len(latents), -1)


class ToyBackbone(BaseBackbone):
    unused_ops = ("qk_norm_rope", "text_attention", "linear_head_norm", "group_norm_silu")
    decode_modes = (DecodeMode.FASTEST,)

    def __init__(self, spec, modules, ops, tuning):
        super().__init__(spec, modules, [ToyStack(modules.transformer, ops)], tuning)
        self.slot_bytes = spec.width * self.dtype.itemsize

    def tokenize(self, prompt):
        return tuple(self._tokenizer(prompt).input_ids)

    def project_text(self, rows, expert=0):
        return apply_layer(self._transformer.text_in, rows.sum(0, keepdim=True).tanh())[0]

    def denoiser(self, geometry, slots, branches, compiled=True, expert=0, has_image=False):
        return ToyDenoiser(self._transformer, slots, branches)


class ToyDecoder:
    def __init__(self, vae, dtype, ops):
        self._vae = vae

    def __call__(self, latent, decode_mode):
        channels_first = latent.movedim(-1, 0)[None]
        return self._vae.decode(channels_first)[0].movedim(0, -1)


# What the forward pass is checked against. A real family calls its diffusers pipeline here.


class ToyStock(Stock):
    pads_text_with_zeros = True

    def predict(self, x, timesteps, text, extras=None):
        return self.transformer(x, timesteps, text)

    def decode(self, latent):
        return self.vae.decode(latent.to(self.vae.dtype))

    def embed(self, prompt):
        ids = self._modules.tokenizer(prompt, return_tensors="pt").input_ids
        return self.padded(self._modules.text_encoder(ids.to(self.vae.device)).last_hidden_state[0])

    def roll_out(self, noise, positive, negative, settings, image=None):
        solver = DPMSolverMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
        solver.set_timesteps(settings.steps)
        levels = torch.linspace(0, math.pi / 2, settings.steps + 1, dtype=torch.float64).cos().clamp(min=0)
        solver.sigmas = levels.float()
        solver.timesteps = (1000 * levels[:-1]).long()
        x = noise
        for timestep in solver.timesteps:
            both = torch.cat([x, x]).to(positive.dtype)
            predictions = self.predict(both, timestep.repeat(2).to(x.device), torch.cat([positive, negative]))
            wanted, unwanted = predictions.float().chunk(2)
            x = solver.step(unwanted.lerp(wanted, settings.guidance), timestep, x).prev_sample
        return x


# The record.


def cosine_schedule(steps, shift):
    levels = [math.cos(math.pi / 2 * number / steps) for number in range(steps)]
    return Schedule([*levels, 0.0])


def read_spec(family, configs):
    return ModelSpec(
        name=configs.folder.name,
        family=family,
        source=str(configs.folder),
        heads=configs.transformer["heads"],
        head_dim=configs.transformer["head_dim"],
        layers=configs.transformer["depth"],
        ffn_width=0,
        text_tokens=TEXT_TOKENS,
        latent_channels=CHANNELS,
        fps=4,
        pixel_stride=2 * configs.vae["upscale"],
        frame_stride=1,
        frames_per_latent=1,
        defaults=Settings(size=(20, 12), frames=6, steps=8, schedule="cosine", make_schedule=cosine_schedule),
    )


def pass_flops(spec, geometry):
    tokens = spec.video_tokens(geometry)
    linears = 2 * tokens * spec.block_parameters
    attention = 4 * tokens**2 * spec.width
    return spec.blocks * (linears + attention)


TOY = Family(
    name="toy",
    title="Toy",
    pipeline="ToyPipeline",
    read_spec=read_spec,
    networks=Networks(
        transformer=f"{__name__}:ToyTransformer",
        vae=f"{__name__}:ToyVae",
        text_encoder="transformers:T5EncoderModel",
    ),
    backbone=f"{__name__}:ToyBackbone",
    decoder=f"{__name__}:ToyDecoder",
    stock=f"{__name__}:ToyStock",
    has_shift=False,
    negative_prompt=lambda: "not a toy",
    pass_flops=pass_flops,
    block_parameters=lambda spec: 4 * spec.width**2,
    work_values=lambda spec, geometry: 3 * geometry.frames * geometry.width * geometry.height,
)


def save_toy(folder):
    """Write a checkpoint with random weights, in diffusers' layout."""
    torch.manual_seed(0)
    encoder_config = T5Config(vocab_size=128, d_model=TEXT_WIDTH, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    randomise(T5EncoderModel(encoder_config)).save_pretrained(folder / "text_encoder")
    randomise(ToyTransformer()).save_pretrained(folder / "transformer")
    randomise(ToyVae()).save_pretrained(folder / "vae")
    tiny_tokenizer().save_pretrained(folder / "tokenizer")
    (folder / "model_index.json").write_text(json.dumps({"_class_name": TOY.pipeline}))
    return folder
