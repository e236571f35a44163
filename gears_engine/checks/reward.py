"""VideoAlign as a plain transformers forward pass: its video processor, whole-text tokens and its Qwen2-VL."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor
from torchvision.transforms.functional import InterpolationMode, resize
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from gears_engine.checks.comparison import Expected, Finding, Outputs
from gears_engine.checks.reference import plain_arithmetic, spare_bytes
from gears_engine.checks.streamed import StoredWeights, StreamedModule
from gears_engine.models.videoalign import VideoAlignFiles
from gears_engine.models.videoalign.frames import MIN_PIXELS, frame_indices
from gears_engine.models.videoalign.network import read_base_config
from gears_engine.models.videoalign.state import read_state
from gears_engine.models.videoalign.tokens import REWARD_TOKENS, VIDEO_TOKEN
from gears_engine.weights.assets import PLACEHOLDER
from gears_engine.weights.loading import without_weights
from gears_engine.weights.tokenizer import load_tokenizer

PART = "reward"


def judge_scores(
    files: VideoAlignFiles,
    clips: Sequence[tuple[Tensor, str]],
    found: Tensor,
    fps: float,
    device: torch.device,
) -> Finding:
    """`found` is the engine's VQ, MQ and TA for each uint8 clip, [frames, height, width, 3], against its prompt."""
    terms = _expected_terms(files, clips, fps, device)
    exact_terms = terms.exact[PART]
    rounded_terms = terms.rounded[PART]
    offset = torch.tensor(files.config.mean) / torch.tensor(files.config.std)
    exact = exact_terms.sum(-1) - offset
    rounded = rounded_terms.sum(-1) - offset
    (finding,) = Expected({PART: exact}, {PART: rounded}).judge({PART: found})

    # In so few scores the library's errors can cancel by luck, and a sound engine would then fail. The length of all
    # the terms' errors is what they usually add up to.
    usual_error = float((rounded_terms - exact_terms).norm() / exact.norm())
    return replace(finding, library_error=max(finding.library_error, float(f"{usual_error:.3g}")))


def _expected_terms(
    files: VideoAlignFiles,
    clips: Sequence[tuple[Tensor, str]],
    fps: float,
    device: torch.device,
) -> Expected:
    """[clips, 3, width]: what each channel of the last hidden state adds to each normalised score."""
    tokenizer = load_tokenizer(files.checkpoint / "tokenizer")
    config = read_base_config(files.base, len(tokenizer))
    config.video_token_id = tokenizer.convert_tokens_to_ids(VIDEO_TOKEN)
    with without_weights():
        model = transformers.Qwen2VLModel(config)
    state = read_state(files, len(tokenizer), torch.device("cpu"), torch.float32)
    streamed = StreamedModule(model, StoredWeights(state, device, spare_bytes(device)))
    inputs = [_inputs(files, tokenizer, clip, prompt, fps).to(device) for clip, prompt in clips]
    reward_ids = tokenizer.convert_tokens_to_ids(list(REWARD_TOKENS))
    std = torch.tensor(files.config.std)[:, None]

    def terms_of(clip_inputs: Any, dtype: torch.dtype) -> Tensor:
        ids = clip_inputs["input_ids"][0].tolist()
        # VideoAlign was trained on plain positions. Left to itself, transformers would give the video three axes.
        positions = torch.arange(len(ids), device=device).expand(3, 1, -1)
        network = streamed.at(dtype, keep_fp32=())
        hidden = network(**clip_inputs, position_ids=positions, use_cache=False).last_hidden_state[0]
        reward_positions = [ids.index(reward_id) for reward_id in reward_ids]
        # The head has one shared row, or one for each score.
        head = state["rm_head.weight"].to(dtype).float()
        return hidden[reward_positions].float().cpu() * head / std

    def compute(dtype: torch.dtype) -> Outputs:
        return {PART: torch.stack([terms_of(clip_inputs, dtype) for clip_inputs in inputs])}

    with plain_arithmetic():
        return Expected.of(compute, engine_dtype=torch.bfloat16)


def _inputs(files: VideoAlignFiles, tokenizer: Any, clip: Tensor, prompt: str, fps: float) -> Any:
    frames = clip[frame_indices(len(clip), fps, files.config)].permute(0, 3, 1, 2)
    height, width = frames.shape[2:]
    max_pixels = files.config.max_pixels
    size = smart_resize(height, width, min_pixels=min(MIN_PIXELS, max_pixels), max_pixels=max_pixels)
    # As VideoAlign's makers resize. The processor's own 8-bit resize rounds differently, enough to move a score.
    frames = resize(frames, list(size), InterpolationMode.BICUBIC, antialias=True)
    processor = transformers.Qwen2VLVideoProcessor(cap_pixels_per_frame=False)
    inputs = processor(videos=[frames], do_sample_frames=False, do_resize=False, return_tensors="pt")

    content = [{"type": "video"}, {"type": "text", "text": files.template.replace(PLACEHOLDER, prompt)}]
    turn = {"role": "user", "content": content}
    chat = tokenizer.apply_chat_template([turn], tokenize=False, add_generation_prompt=True)
    video_tokens = int(inputs["video_grid_thw"].prod()) // processor.merge_size**2
    text = chat.replace(VIDEO_TOKEN, VIDEO_TOKEN * video_tokens)
    inputs["input_ids"] = tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
    return inputs
