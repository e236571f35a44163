"""VideoAlign at its published shapes with random weights: the real cost, meaningless scores, no download."""

import shutil
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerFast

from gears_bench.random_weights import CONFIGS, fill, word_tokenizer
from gears_bench.scripted_text import WORDS
from gears_engine.models.videoalign import VideoAlign
from gears_engine.models.videoalign.config import read_config
from gears_engine.models.videoalign.files import WHOLE_MODEL
from gears_engine.models.videoalign.network import KEEP_FP32, Network, read_base_config
from gears_engine.models.videoalign.tokens import REWARD_TOKENS, VIDEO_TOKEN, Conversation
from gears_engine.weights.assets import PLACEHOLDER

_CONFIG = CONFIGS / "VideoReward" / "model_config.json"
_BASE = CONFIGS / "Qwen2-VL-2B-Instruct"
_VOCABULARY = 151_660
# Qwen's tokens before, between and after the video and the three reward tokens in the real chat, without the prompt.
_GAPS = (15, 293, 266, 236, 8)


def random_videoalign(device: torch.device, dtype: torch.dtype, seed: int = 0) -> VideoAlign:
    config = read_config(_CONFIG)
    module = Network(read_base_config(_BASE, _VOCABULARY), config)
    fill(module, device, dtype, seed, KEEP_FP32)
    conversation = Conversation(_tokenizer(), _template())
    return VideoAlign(module, conversation, config, revision=None)


def save_random_videoalign(folder: Path, device: torch.device, dtype: torch.dtype) -> None:
    """In the published layout, with the prompt template as `template.txt`."""
    checkpoint = folder / "checkpoint-1"
    _tokenizer().save_pretrained(checkpoint / "tokenizer")
    weights = random_videoalign(device, dtype).module.state_dict()
    torch.save(weights, checkpoint / WHOLE_MODEL)
    shutil.copytree(_BASE, folder / read_config(_CONFIG).base)
    shutil.copy(_CONFIG, folder)
    (folder / "template.txt").write_text(_template())


def _tokenizer() -> PreTrainedTokenizerFast:
    special_tokens = [VIDEO_TOKEN, *REWARD_TOKENS]
    tokenizer = word_tokenizer(_VOCABULARY - len(special_tokens))
    tokenizer.add_special_tokens(special_tokens)
    only_the_text = "{{ messages[0].content[1].text }}"
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=only_the_text)


def _template() -> str:
    """Made-up words, with each special token as far in as it is in the real chat."""
    vq, mq, ta = REWARD_TOKENS
    marks = (VIDEO_TOKEN, vq, mq, f" {PLACEHOLDER}{ta}", "")
    template = ""
    for gap, mark in zip(_GAPS, marks, strict=True):
        template += " ".join(WORDS[:gap]) + mark
    return template
