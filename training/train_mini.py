"""Train `mini`, its four-step distillation and its tiny decoder, and write them in the diffusers layout."""

import argparse
import math
import time
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan, DPMSolverMultistepScheduler, WanPipeline, WanTransformer3DModel
from safetensors.torch import save_file
from transformers import UMT5EncoderModel

from gears_engine.models.tiny_decoder import files as tiny_files
from training.captions import caption_table, embed, new_text_encoder, new_tokenizer
from training.distil import distil
from training.evaluate import FEW_STEP_FOLDER, evaluate
from training.examples import BothSizes
from training.fit import Budget
from training.flow import new_transformer, train_flow
from training.tiny_decoder import train_tiny_decoder
from training.vae import initialise, new_vae, train_vae

STAGES = ("vae", "flow", "distil", "tiny", "evaluate")
STEPS_AND_BATCH = {"vae": (5550, 6), "flow": (5650, 128), "distil": (2000, 128), "tiny": (3000, 16)}
# Batches keep their full size, so a smoke run meets the same kernels and shows the real time per step.
SMOKE = {
    **{f"{stage}_steps": 30 for stage in STEPS_AND_BATCH},
    "clips": 128,
    "pairs": 128,
    "captions": 1,
    "samples": 2,
    "sampling_steps": 2,
}


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the model's folder; the contact sheet goes beside it, as OUT.png")
    add("--stages", nargs="+", choices=STAGES, default=STAGES, help="a stage reads the earlier ones from OUT")
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu", help="where to train")
    add("--seed", type=int, default=0, help="each stage derives its own from this")
    add("--start-from", type=Path, help="a model's folder, whose weights the first two stages go on training")
    for stage, (steps, batch) in STEPS_AND_BATCH.items():
        add(f"--{stage}-steps", type=int, default=steps, help="optimiser steps")
        add(f"--{stage}-batch", type=int, default=batch, help="clips per step")
        add(f"--{stage}-seconds", type=float, default=math.inf, help="end sooner, with the full rate decay")
    add("--clips", type=int, default=20480, help="clips encoded at each size")
    add("--pairs", type=int, default=49152, help="steps of the teacher that the distillation learns from")
    add("--captions", type=int, default=24, help="captions per combination of attributes")
    add("--samples", type=int, default=72, help="videos per line of the evaluation")
    add("--sampling-steps", type=int, default=50, help="solver steps in the evaluation")
    add("--smoke", action="store_true", help="a few steps of each stage, to check the machine")
    if parser.parse_args(argv).smoke:
        parser.set_defaults(**SMOKE)
    return parser.parse_args(argv)


def budget_of(stage: str, args: argparse.Namespace) -> Budget:
    chosen = vars(args)
    return Budget(chosen[f"{stage}_steps"], chosen[f"{stage}_batch"], chosen[f"{stage}_seconds"])


def load(model_class: Any, folder: Path, args: argparse.Namespace) -> Any:
    return model_class.from_pretrained(folder, dtype=torch.float32).to(args.device)


def encode_examples(vae: AutoencoderKLWan, encoder: UMT5EncoderModel, args: argparse.Namespace) -> BothSizes:
    captions = caption_table(new_tokenizer(), encoder, args.captions, args.seed)
    return BothSizes.encode(vae, captions, args.clips)


def vae_stage(args: argparse.Namespace) -> None:
    if args.start_from:
        vae = load(AutoencoderKLWan, args.start_from / "vae", args)
    else:
        vae = new_vae()
        initialise(vae)
        vae.to(args.device)
    train_vae(vae, budget_of("vae", args))
    save_in_16_bits(vae, args.out / "vae")


def flow_stage(args: argparse.Namespace) -> None:
    vae = load(AutoencoderKLWan, args.out / "vae", args)
    tokenizer = new_tokenizer()
    if args.start_from:
        encoder = load(UMT5EncoderModel, args.start_from / "text_encoder", args)
        transformer = load(WanTransformer3DModel, args.start_from / "transformer", args)
    else:
        encoder = new_text_encoder(len(tokenizer)).to(args.device)
        transformer = new_transformer().to(args.device)
    train_flow(transformer, encode_examples(vae, encoder, args), budget_of("flow", args))

    scheduler = DPMSolverMultistepScheduler(
        algorithm_type="sde-dpmsolver++", prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0
    )
    pipeline = WanPipeline(
        tokenizer=tokenizer,
        text_encoder=encoder,
        vae=vae,
        scheduler=scheduler,
        transformer=transformer,
        expand_timesteps=True,  # How diffusers marks a model that takes a clean first frame.
    )
    pipeline.save_config(args.out)
    tokenizer.save_pretrained(args.out / "tokenizer")
    scheduler.save_pretrained(args.out / "scheduler")
    encoder.half().save_pretrained(args.out / "text_encoder")
    save_in_16_bits(transformer, args.out / "transformer")


def distil_stage(args: argparse.Namespace) -> None:
    vae = load(AutoencoderKLWan, args.out / "vae", args)
    encoder = load(UMT5EncoderModel, args.out / "text_encoder", args)
    teacher = load(WanTransformer3DModel, args.out / "transformer", args)
    empty_text = embed(new_tokenizer(), encoder, [""])
    examples = encode_examples(vae, encoder, args)
    student = distil(teacher, examples, empty_text, args.pairs, budget_of("distil", args))
    save_in_16_bits(student, args.out / FEW_STEP_FOLDER)


def tiny_stage(args: argparse.Namespace) -> None:
    vae = load(AutoencoderKLWan, args.out / "vae", args)
    network = train_tiny_decoder(vae, math.ceil(args.clips / 4), budget_of("tiny", args))
    save_file(network.half().state_dict(), args.out / tiny_files.OWN_FILE)


def save_in_16_bits(model: Any, folder: Path) -> None:
    # diffusers would write the path that the model was loaded from into its config.
    config = {name: value for name, value in model.config.items() if not name.startswith("_")}
    saved = type(model).from_config(config)
    saved.load_state_dict(model.state_dict())
    saved.half().save_pretrained(folder)


def evaluate_stage(args: argparse.Namespace) -> None:
    sheet = Path(f"{args.out.resolve()}.png")
    evaluate(args.out, sheet, samples=args.samples, steps=args.sampling_steps, device=args.device)


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    # cuDNN's attention builds a plan per shape, which takes longer than these short sequences ever save.
    torch.backends.cuda.enable_cudnn_sdp(False)
    stages = {
        "vae": vae_stage,
        "flow": flow_stage,
        "distil": distil_stage,
        "tiny": tiny_stage,
        "evaluate": evaluate_stage,
    }
    for index, name in enumerate(STAGES):
        if name in args.stages:
            print(name, flush=True)
            started = time.monotonic()
            torch.manual_seed(len(STAGES) * args.seed + index)
            torch.backends.cudnn.benchmark = name in ("vae", "tiny")  # Only their convolutions repay the search.
            stages[name](args)
            print(f"  took {time.monotonic() - started:.1f} s", flush=True)


if __name__ == "__main__":
    main()
