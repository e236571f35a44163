"""Captions as uneven as real ones, and the tokenizer and text encoder that read them."""

import random
from collections.abc import Sequence
from itertools import product

import torch
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

from gears_engine.mini.vocabulary import MEANINGS, SEPARATORS, UNWANTED, WORDS
from training.clips import LABELS

TEXT_DIM = 64
CAPTION_TOKENS = 32
EMPTY, WRONG, OMITTED, DESCRIBED, RAMBLING = 0.1, 0.06, 0.06, 0.5, 0.25
FILLER = ("a", "the", "moving", "that glides", "with edges", "on a dark background", "and", "very", "in this video")


def new_tokenizer() -> PreTrainedTokenizerFast:
    """One token per known word, and one for each run of other words, so long prose looks like a short caption."""
    vocabulary = {word: index for index, word in enumerate(["<pad>", "</s>", "<unk>", *MEANINGS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Lowercase(), normalizers.Replace(Regex(SEPARATORS), " "), normalizers.Replace(Regex(UNWANTED), "")]
    )
    known = pre_tokenizers.Split(Regex(rf"\b(?:{'|'.join(MEANINGS)})\b"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([known, pre_tokenizers.Split(Regex("^ +$"), "removed")])
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>", model_max_length=512
    )


@torch.no_grad()
def new_text_encoder(vocabulary_size: int) -> UMT5EncoderModel:
    """Random and never trained. With damped layers each row stays close to its own word's embedding."""
    sizes = {"d_model": TEXT_DIM, "d_kv": 32, "num_heads": 2, "d_ff": 128, "num_layers": 2}
    encoder = UMT5EncoderModel(UMT5Config(vocab_size=vocabulary_size, **sizes)).eval()
    for name, weight in encoder.named_parameters():
        if name.endswith((".o.weight", ".wo.weight")):
            weight *= 0.1
    return encoder


def caption(label: Sequence[int], rng: random.Random) -> str:
    """Describe a clip with this row of `Clips.labels`. Colour, shape and direction may be wrong; quality never is."""
    if rng.random() < EMPTY:
        return ""
    subject: list[Sequence[str]] = []
    quality: list[Sequence[str]] = []
    for position, (index, values) in enumerate(zip(label, WORDS.values(), strict=True)):
        synonyms = list(values.values())
        if position < 3 and rng.random() >= OMITTED:
            subject.append(rng.choice(synonyms) if rng.random() < WRONG else synonyms[index])
        elif position >= 3 and index != 1 and rng.random() < DESCRIBED:  # The middle grade has no word.
            quality.append(synonyms[index // 2])
    mentions = subject + quality
    if rng.random() < RAMBLING:
        mentions += rng.choices(mentions, k=rng.randint(0, 2 * len(mentions)))
    rng.shuffle(mentions)
    words = [options[0] if rng.random() < 0.4 else rng.choice(options) for options in mentions]
    text = " ".join(f"{rng.choice(FILLER)} {word}" if rng.random() < 0.6 else word + "," for word in words)
    return rng.choice([text, text.capitalize() + ".", f"{text} {rng.choice(FILLER)}"])


@torch.no_grad()
def embed(tokenizer: PreTrainedTokenizerFast, encoder: UMT5EncoderModel, texts: list[str]) -> Tensor:
    """The first `CAPTION_TOKENS` rows of Wan's conditioning: zeros follow the prompt."""
    tokens = tokenizer(texts, padding="max_length", max_length=CAPTION_TOKENS, truncation=True)
    ids, mask = (torch.tensor(tokens[key], device=encoder.device) for key in ("input_ids", "attention_mask"))
    return encoder(ids, mask).last_hidden_state * mask[..., None]


def caption_table(tokenizer: PreTrainedTokenizerFast, encoder: UMT5EncoderModel, variants: int, seed: int) -> Tensor:
    """Embedded captions for every label, as [*LABELS, variants, tokens, width]."""
    rng = random.Random(seed)
    labels = list(product(*map(range, LABELS)))
    rows = [embed(tokenizer, encoder, [caption(label, rng) for label in labels]) for _ in range(variants)]
    return torch.stack(rows, 1).unflatten(0, LABELS)
