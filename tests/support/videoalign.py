"""A tiny VideoAlign checkpoint in the published layout. Its weights are random; upstream's code has scored them."""

import json
import shutil
import string
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, normalizers
from transformers import PreTrainedTokenizerFast

DATA = Path(__file__).parents[1] / "data" / "videoalign-tiny"
TEMPLATE = "look: <|VQ_reward|>\nmotion: <|MQ_reward|>\nprompt - {text_prompt}\nmatch: <|TA_reward|>\n"
CHAT = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% for part in turn.content %}"
    "{{ '<|vision_start|><|video_pad|><|vision_end|>' if part.type == 'video' else part.text }}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONFIG = {
    "data_config": {
        "fps": 2.0,
        "max_frame_pixels": 56 * 84,
        "prompt_template_type": "detailed_special",
        "sample_type": "uniform",
    },
    "model_config": {"model_name_or_path": "base", "output_dim": 1, "use_special_tokens": True},
    "peft_lora_config": {"lora_r": 4, "lora_alpha": 8},
    "inference_config": {"VQ_mean": -1, "VQ_std": 0.5, "MQ_mean": -0.5, "MQ_std": 2, "TA_mean": -2, "TA_std": 1.5},
}


def tiny_tokenizer():
    """64 entries, the special ones where the weights expect them. Its merges can span the edges of a prompt."""
    names = "im_end im_start vision_start vision_end vision_pad image_pad video_pad VQ_reward MQ_reward TA_reward"
    special = [f"<|{name}|>" for name in names.split()]
    merges = [(" ", "a"), (" ", "t"), (".", "\n"), ("i", "n")]
    entries = ["?", *string.ascii_lowercase, *string.digits, *" \n.,:-'<>|_{}", *special, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({entry: id_ for id_, entry in enumerate(entries)}, merges, unk_token="?"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.add_special_tokens(special)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT)


def save_tiny_videoalign(folder: Path) -> tuple[Path, Path]:
    """Return the checkpoint's folder and the template file. They need no network, and can be moved."""
    checkpoint = folder / "checkpoint-10"
    tiny_tokenizer().save_pretrained(checkpoint / "tokenizer")
    torch.save(load_file(DATA / "weights.safetensors"), checkpoint / "model.pth")
    (folder / "base").mkdir()
    shutil.copyfile(DATA / "config.json", folder / "base" / "config.json")
    (folder / "model_config.json").write_text(json.dumps(CONFIG))
    (folder / "template.txt").write_text(TEMPLATE)
    return folder, folder / "template.txt"
