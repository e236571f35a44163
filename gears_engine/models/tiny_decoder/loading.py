"""From a model's folder to its `Previews`."""

from pathlib import Path

from gears_engine.core.errors import CheckpointError, first_line
from gears_engine.models.backbone import Backbone
from gears_engine.models.model_files import ModelFiles
from gears_engine.models.spec import ModelSpec
from gears_engine.models.tiny_decoder import files
from gears_engine.models.tiny_decoder.decoder import TinyDecoder
from gears_engine.models.tiny_decoder.network import TinyNetwork
from gears_engine.models.tiny_decoder.previews import Previews
from gears_engine.weights.tensors import read_file


def previews_for(model: ModelFiles, backbone: Backbone, code_digest: str) -> Previews:
    """Nothing is downloaded or read until a search asks for a preview."""
    spec, folder = model.spec, model.folder
    model_identity = model.identity
    # The backbone will hold the result. Holding it in turn would keep its weights until a collection.
    device, dtype, ops = backbone.device, backbone.dtype, backbone.ops

    def load() -> TinyDecoder:
        network = _read(files.locate(spec, folder), spec)
        return TinyDecoder(network.to(device), dtype, ops)

    def identify() -> list[object]:
        return [model_identity, files.identity(spec, folder), str(dtype), ops.chosen, code_digest]

    return Previews(load, identify=identify)


def _read(path: Path, spec: ModelSpec) -> TinyNetwork:
    tensors = read_file(path)
    try:
        network = TinyNetwork.from_tensors(tensors)
    except (KeyError, IndexError, TypeError, RuntimeError) as error:
        raise CheckpointError(f"{path} does not have the layers of a tiny decoder ({first_line(error)})") from error
    channels = network.shape.latent_channels
    if channels != spec.latent_channels:
        raise CheckpointError(f"{path} is for latents of {channels} channels, not {spec.latent_channels}")
    return network
