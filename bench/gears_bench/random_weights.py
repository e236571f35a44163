"""Stand-ins for published weights and tokenizers: the real cost, with no download and no meaning."""

import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from gears_bench.scripted_text import WORDS
from gears_engine.weights.loading import load_strict

CONFIGS = Path(__file__).parent / "configs"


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


def random_picture(size: tuple[int, int]) -> Image.Image:
    """Smooth blotches of colour, to serve as a first frame."""
    corners = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(corners).resize(size, Image.Resampling.BICUBIC)


def save_once(destination: Path, save: Callable[[Path], object]) -> None:
    """It gets its name only when it is whole, so a write that was interrupted is made again."""
    if destination.exists():
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        unfinished = Path(scratch, destination.name)
        save(unfinished)
        unfinished.rename(destination)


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
