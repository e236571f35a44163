"""Stage two: a small Wan transformer, trained by flow matching on the VAE's latents."""

import torch
from diffusers import WanTransformer3DModel
from torch import Tensor, nn

from training.captions import TEXT_DIM
from training.examples import Batch, BothSizes
from training.fit import Budget, fit, mixed_precision
from training.vae import CHANNELS

TEXT_ROWS = 512
SHIFT = 3.0
HALF_SIZE_WEIGHT = 0.25
"""A clip at half size has a quarter of the values, so its mean error counts that much."""


@torch.no_grad()
def new_transformer() -> WanTransformer3DModel:
    model = WanTransformer3DModel(
        num_attention_heads=2,
        num_layers=4,
        ffn_dim=768,
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        text_dim=TEXT_DIM,
        freq_dim=64,
    )
    silent = [model.proj_out, model.condition_embedder.time_proj]  # These layers start at zero.
    text_embedder = model.condition_embedder.text_embedder
    for layer in (text_embedder.linear_1, text_embedder.linear_2):
        nn.init.kaiming_normal_(layer.weight)
        layer.bias.zero_()
    for block in model.blocks:
        silent += [block.attn1.to_out[0], block.attn2.to_out[0], block.ffn.net[2]]
        block.scale_shift_table[:, 2::3] = 1  # The gates.
        # Padding outnumbers the words a hundred to one, so queries start out pointing away from its key.
        away = torch.randn_like(block.attn2.to_q.bias)
        block.attn2.to_q.bias.copy_(0.5 * away)
        block.attn2.to_k.bias.copy_(-0.2 * away)
    for layer in silent:
        layer.weight.zero_()
        layer.bias.zero_()
    return model


def velocity(model: WanTransformer3DModel, latents: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
    """The stock forward as if `text` had zero rows up to 512: each of its own zero rows counts several times.

    Every text must end in at least one zero row for that to be exact.
    """
    padding = ~text.any(-1)
    present = padding.sum(1, keepdim=True)
    absent = TEXT_ROWS - text.shape[1]
    log_weight = torch.log1p(absent / present.clamp_min(1))
    bias = (padding * log_weight)[:, None, None]

    def with_bias(attention: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, context = arguments[:2]
        return hidden, context, bias

    hooks = [block.attn2.register_forward_pre_hook(with_bias) for block in model.blocks]
    prediction = model(latents, timestep, text).sample
    for hook in hooks:
        hook.remove()
    return prediction


def predict(model: WanTransformer3DModel, batch: Batch, noisy: Tensor, level: Tensor) -> Tensor:
    with mixed_precision(noisy.device):
        return velocity(model, noisy, timestep=batch.timesteps(level), text=batch.text)


def flow_loss(model: WanTransformer3DModel, batch: Batch) -> Tensor:
    uniform = 0.01 + 0.99 * torch.rand(len(batch.clean), device=batch.clean.device)
    level = SHIFT * uniform / (1 + (SHIFT - 1) * uniform)
    noise = torch.randn_like(batch.clean)
    prediction = predict(model, batch, batch.noised(level, noise), level)
    return batch.error(prediction, noise - batch.clean)


def train_flow(model: WanTransformer3DModel, examples: BothSizes, budget: Budget) -> None:
    def loss() -> Tensor:
        at_full_size = flow_loss(model, examples.full.draw(budget.batch))
        at_half_size = flow_loss(model, examples.half.draw(budget.half_size_batch))
        return at_full_size + HALF_SIZE_WEIGHT * at_half_size

    fit(model, loss, budget, matrix_rate=0.005, vector_rate=0.002)
