"""The layout in which Wan's makers publish it: `.pth` files, and a transformer at the top or two in folders."""

from __future__ import annotations

from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from gears_engine.core.files import read_json
from gears_engine.models.wan import vae_configs
from gears_engine.weights.layouts import WEIGHTS_STEM, Layout

if TYPE_CHECKING:
    from gears_engine.weights.tensors import Stored

VAE_FILE = "Wan2.1_VAE.pth"
VAE_2_2_FILE = "Wan2.2_VAE.pth"
"""Only the 5B has this VAE. Wan2.2's other models come with the earlier one."""
TEXT_ENCODER_FILE = "models_t5_umt5-xxl-enc-bf16.pth"

_TOP = "."
_EXPERT_FOLDERS = ("high_noise_model", "low_noise_model")
_TEXT_OR_IMAGE = "ti2v"
"""The 5B's `model_type`."""
_INDEXES: dict[tuple[str, int], dict[str, Any]] = {
    ("t2v", 1): {"_class_name": "WanPipeline"},
    ("vace", 1): {"_class_name": "WanVACEPipeline"},
    (_TEXT_OR_IMAGE, 1): {"_class_name": "WanPipeline", "expand_timesteps": True},
    ("t2v", 2): {"_class_name": "WanPipeline", "boundary_ratio": 0.875},
    ("i2v", 2): {"_class_name": "WanImageToVideoPipeline", "boundary_ratio": 0.9},
}
"""By task and number of experts, what diffusers' `model_index.json` would say. Wan keeps these facts in its code."""
_KEYS_AS_IN_DIFFUSERS = ("patch_size", "text_dim", "freq_dim", "eps")


class OriginalLayout(Layout):
    marker = "Wan's config.json"
    tokenizer_folder = "google/umt5-xxl"
    transformer_files = (f"*{WEIGHTS_STEM}*",)
    text_encoder_files = (TEXT_ENCODER_FILE,)

    def fits(self, folder: Path) -> bool:
        config_file = _config_file(folder)
        return config_file.exists() and "dim" in read_json(config_file)

    def transformer_folders(self, experts: int) -> tuple[str, ...]:
        return _EXPERT_FOLDERS if experts > 1 else (_TOP,)

    def shared_patterns(self) -> list[str]:
        return [VAE_FILE, VAE_2_2_FILE, TEXT_ENCODER_FILE, f"{self.tokenizer_folder}/*"]

    def transformer_patterns(self, subfolder: str, with_weights: bool) -> list[str]:
        names = ["config.json", f"{WEIGHTS_STEM}*"] if with_weights else ["config.json"]
        return [PurePosixPath(subfolder, name).as_posix() for name in names]

    def identifying_files(self, folder: Path) -> list[Path]:
        configs = [folder / subfolder / "config.json" for subfolder in (_TOP, *_EXPERT_FOLDERS)]
        return [*configs, _vae_file(folder), folder / TEXT_ENCODER_FILE]

    def pipeline_index(self, folder: Path) -> dict[str, Any]:
        task = _task(folder)
        experts = 2 if _has_experts(folder) else 1
        unsupported = {"_class_name": f"Wan model for {task}"}
        return dict(_INDEXES.get((task, experts), unsupported))

    def transformer_config(self, folder: Path, subfolder: str | None = None) -> dict[str, Any]:
        wan = read_json(folder / subfolder / "config.json" if subfolder else _config_file(folder))
        config = {key: wan[key] for key in _KEYS_AS_IN_DIFFUSERS if key in wan}
        config |= {
            "num_attention_heads": wan["num_heads"],
            "attention_head_dim": wan["dim"] // wan["num_heads"],
            "ffn_dim": wan["ffn_dim"],
            "num_layers": wan["num_layers"],
            "in_channels": wan["in_dim"],
            "out_channels": wan["out_dim"],
        }
        if _is_vace(wan):
            every_other_layer = list(range(0, wan["num_layers"], 2))
            config["vace_layers"] = wan.get("vace_layers") or every_other_layer
            config["vace_in_channels"] = wan.get("vace_in_dim") or wan["in_dim"]
        return config

    def vae_config(self, folder: Path) -> dict[str, Any]:
        """The folder has none, so this is all that does not depend on the VAE's width."""
        return dict(vae_configs.WAN_2_2 if _task(folder) == _TEXT_OR_IMAGE else vae_configs.WAN_2_1)

    def read_vae(self, folder: Path) -> Stored:
        from gears_engine.models.wan import original

        read = original.read_vae_2_2 if _task(folder) == _TEXT_OR_IMAGE else original.read_vae
        return read(_vae_file(folder))

    def read_text_encoder(self, folder: Path) -> Stored:
        from gears_engine.models.wan import original

        return original.read_text_encoder(folder / TEXT_ENCODER_FILE)


ORIGINAL_LAYOUT = OriginalLayout()


def _has_experts(folder: Path) -> bool:
    return (folder / _EXPERT_FOLDERS[0] / "config.json").exists()


def _config_file(folder: Path) -> Path:
    """Of the transformer, or of the first of two."""
    subfolder = _EXPERT_FOLDERS[0] if _has_experts(folder) else _TOP
    return folder / subfolder / "config.json"


def _task(folder: Path) -> str:
    wan = read_json(_config_file(folder))
    return "vace" if _is_vace(wan) else str(wan.get("model_type", "t2v"))


def _vae_file(folder: Path) -> Path:
    return folder / (VAE_2_2_FILE if _task(folder) == _TEXT_OR_IMAGE else VAE_FILE)


def _is_vace(wan: dict[str, Any]) -> bool:
    return wan.get("_class_name") == "VaceWanModel"
