"""SigLIP on its published weights, and a tiny checkpoint in PickScore's layout, against transformers' own recipes."""

import json
import shutil
import string

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from gears_engine import Engine
from gears_engine.core.errors import CheckpointError
from gears_engine.rewards import identity_on_disk, resolve_reward
from gears_engine.rewards.clip_scorer import ClipScorer
from tests.support.hub_server import serving

CPU = torch.device("cpu")


def loaded(choice):
    return resolve_reward(choice).fetch().load(CPU, torch.float32, on_host=False)


def library_logit(model, processor, frames, prompt, **text_options):
    images = [Image.fromarray(frame) for frame in frames]
    inputs = processor(text=[prompt], images=images, return_tensors="pt", truncation=True, **text_options)
    with torch.inference_mode():
        return model(**inputs).logits_per_text.mean().item()


def test_siglip_ranks_minis_clips_of_the_right_colour_first_and_gives_the_librarys_logit():
    prompts = [f"a {colour} circle moving right" for colour in ("red", "green", "blue")]
    with Engine.from_pretrained("mini", device="cpu", method="base", steps=12) as engine:
        # One frame of each keeps this short, since every frame is scored by itself.
        clips = [engine.generate(prompt, seed=1).video[8:9] for prompt in prompts]
    siglip = loaded("siglip")
    scores = [[siglip.score(torch.from_numpy(clip), prompt, 8).item() for clip in clips] for prompt in prompts]
    assert np.argmax(scores, axis=1).tolist() == [0, 1, 2]

    expected = library_logit(siglip._model, siglip._processor, clips[0], prompts[0], padding="max_length")
    assert scores[0][0] == pytest.approx(expected, abs=0.01)


@pytest.fixture
def tiny_clip(tmp_path):
    pieces = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    pieces += ["<", "|", "><", "></w>", "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(
        vocab={piece: number for number, piece in enumerate(pieces)}, merges=[], model_max_length=77
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    processor = transformers.CLIPProcessor(images, tokenizer)
    layers = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    marks = {"bos_token_id": len(pieces) - 2, "eos_token_id": len(pieces) - 1}
    config = transformers.CLIPConfig(
        text_config={**layers, **marks, "vocab_size": len(pieces)},
        vision_config={**layers, "image_size": 32, "patch_size": 16},
        projection_dim=8,
    )
    torch.manual_seed(0)
    model = transformers.CLIPModel(config).eval()
    model.save_pretrained(tmp_path / "pick")
    processor.save_pretrained(tmp_path / "pick")
    return tmp_path / "pick", model, processor


def ramp(frames=15):
    """A wide clip in which no two frames and no two channels are alike."""
    coarse = torch.rand(frames, 3, 2, 3, generator=torch.Generator().manual_seed(0))
    smooth = torch.nn.functional.interpolate(coarse, size=(48, 80), mode="bilinear")
    return (255 * smooth).byte().permute(0, 2, 3, 1)


@pytest.mark.parametrize("prompt", ["A red Fox", "a very long prompt " * 30])
def test_another_checkpoint_of_clips_type_gives_the_librarys_logit_for_eight_frames(tiny_clip, prompt):
    folder, model, processor = tiny_clip
    video = ramp()
    expected = library_logit(model, processor, video[::2].numpy(), prompt)
    assert loaded(folder).score(video, prompt, 8).item() == pytest.approx(expected, abs=0.01)
    assert library_logit(model, processor, video[:8].numpy(), prompt) != pytest.approx(expected, abs=0.03)


def test_a_checkpoint_is_found_by_its_hub_id_and_one_format_of_its_weights_is_enough(tiny_clip, monkeypatch):
    folder, model, _ = tiny_clip
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    older = shutil.copytree(folder, folder.parent / "older", ignore=shutil.ignore_patterns("*.safetensors"))
    expected = loaded(folder).score(ramp(), "a fox", 8).item()
    with serving({"lab/pick": folder, "lab/older": older}, folder.parent, monkeypatch):
        for name in ("lab/pick", "lab/older"):
            assert loaded(name).score(ramp(), "a fox", 8).item() == pytest.approx(expected, abs=1e-5)
        assert not list(resolve_reward("lab/pick").fetch().location.glob("*.bin"))


def test_a_folder_is_known_by_its_weights_and_a_missing_tensor_is_named(tiny_clip):
    folder, _, _ = tiny_clip
    before = identity_on_disk(folder)
    assert before == resolve_reward(folder).fetch().identity()
    tensors = load_file(folder / "model.safetensors")
    del tensors["visual_projection.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert identity_on_disk(folder) != before
    with pytest.raises(CheckpointError, match=r"visual_projection\.weight"):
        loaded(folder)


def test_a_folder_of_another_kind_or_without_a_tokenizer_is_refused_before_loading(tiny_clip):
    folder, _, _ = tiny_clip
    (folder / "tokenizer.json").unlink()
    with pytest.raises(CheckpointError, match="lacks its tokenizer"):
        resolve_reward(folder).fetch()
    (folder / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(CheckpointError, match="'bert', not clip or siglip"):
        resolve_reward(folder).fetch()


@pytest.mark.gpu
@pytest.mark.parametrize("on_host", [False, True])
def test_a_gpu_gives_the_cpus_score_and_leaves_it_there(tiny_clip, on_host):
    folder, _, _ = tiny_clip
    scorer = ClipScorer(folder, torch.device("cuda"), on_host=on_host)
    for _ in range(2):
        score = scorer.score(ramp().cuda(), "a fox", 8)
        assert score.is_cuda
        assert score.item() == pytest.approx(loaded(folder).score(ramp(), "a fox", 8).item(), abs=0.05)
