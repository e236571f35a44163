"""Stand-ins for published weights and tokenizers: the real cost, with no download and no meaning."""

import string
from collections.abc import Collection
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from gears_engine.weights.loading import load_strict

CONFIGS = Path(__file__).parent / "configs"
WORDS = [first + second for first in string.ascii_lowercase for second in ["", *string.ascii_lowercase]]
"""Every word of one or two letters."""


def fill(
    module: torch.nn.Module, device: torch.device, dtype: torch.dtype, seed: int, keep_fp32: Collection[str] = ()
) -> None:
    """Give a module that was built empty seeded weights that keep its activations near unit size."""
    generator = torch.Generator(device).manual_seed(seed)
    state = {}
    for name, parameter in module.state_dict().items():
        tensor = torch.empty(parameter.shape, device=device, dtype=dtype)
        is_matrix = tensor.ndim > 1 and not name.endswith("gamma")  # That is the gain of a VAE's norm.
        if is_matrix:
            fan_in = tensor[0].numel()
            state[name] = tensor.normal_(std=fan_in**-0.5, generator=generator)
        else:
            mean = 0.0 if name.endswith("bias") else 1.0
            state[name] = tensor.normal_(mean=mean, std=0.02, generator=generator)
    load_strict(module, state, CONFIGS, device, dtype, keep_fp32)


def word_tokenizer(size: int = 0) -> Tokenizer:
    """Each word is one token, chosen by its first two letters. Ids 0 and 1 are `<pad>` and `</s>`.

    Made-up words, which only decoding reaches, fill the vocabulary up to `size`.
    """
    words = ["<pad>", "</s>", "?", *WORDS]
    for token_id in range(len(words), size):
        letters = WORDS[token_id % len(WORDS)]
        words.append(f"{letters}{token_id}")
    vocabulary = {word: token_id for token_id, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    keep_two_letters = normalizers.Replace(Regex(r"(?<=\w\w)\w+"), "")
    tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), keep_two_letters])
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer
