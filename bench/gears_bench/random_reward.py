"""VideoAlign at its published shapes with random weights: the real cost, meaningless scores, no download."""

import itertools
import string
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from gears_engine.models.assets import PLACEHOLDER
from gears_engine.models.videoalign import VideoAlign
from gears_engine.models.videoalign.config import read_config
from gears_engine.models.videoalign.network import KEEP_FP32, Network, read_base_config
from gears_engine.models.videoalign.tokens import REWARD_TOKENS, VIDEO_TOKEN, Conversation
from gears_engine.models.weights import load_strict

CONFIGS = Path(__file__).parent / "configs"

_VOCABULARY = 151_660
# Qwen's tokens before, between and after the video and the three reward tokens in the real chat, without the prompt.
_GAPS = (15, 293, 266, 236, 8)


def random_videoalign(device: torch.device, dtype: torch.dtype, seed: int = 0) -> VideoAlign:
    config = read_config(CONFIGS / "VideoReward" / "model_config.json")
    module = Network(read_base_config(CONFIGS / "Qwen2-VL-2B-Instruct", _VOCABULARY), config)
    generator = torch.Generator(device).manual_seed(seed)
    state = {}
    for name, parameter in module.named_parameters():
        tensor = torch.empty(parameter.shape, device=device, dtype=dtype)
        if tensor.ndim > 1:
            state[name] = tensor.normal_(std=tensor[0].numel() ** -0.5, generator=generator)
        else:
            state[name] = tensor.normal_(mean=float(name.endswith("weight")), std=0.02, generator=generator)
    load_strict(module, state, CONFIGS, device, dtype, KEEP_FP32)
    return VideoAlign(module, _conversation(), config, revision=None)


def _conversation() -> Conversation:
    """Each word is one token, chosen by its first two letters."""
    words = ["".join(pair) for pair in itertools.product(string.ascii_lowercase, ["", *string.ascii_lowercase])]
    tokenizer = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(["?", *words])}, unk_token="?"))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Lowercase(), normalizers.Replace(Regex(r"(?<=\w\w)\w+"), "")]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens([VIDEO_TOKEN, *REWARD_TOKENS])
    vq, mq, ta = REWARD_TOKENS
    marks = (VIDEO_TOKEN, vq, mq, f" {PLACEHOLDER}{ta}", "")
    template = "".join(" ".join(words[:gap]) + mark for gap, mark in zip(_GAPS, marks, strict=True))
    chat = "{{ messages[0].content[1].text }}"
    return Conversation(PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=chat), template)
