"""Signs, in the configs of any family, of a variant that the engine cannot run."""

from typing import Any

from gears_engine.models.spec import Configs


def unsupported_patches(configs: Configs, patch_size: Any) -> str | None:
    """What the model is, unless its transformer takes latents in patches of `patch_size`."""
    stated_patch_size = configs.transformer.get("patch_size", patch_size)
    if stated_patch_size != patch_size:
        return f"a model with patches of {stated_patch_size}"
    return None
