"""Errors whose message is meant for the user. The command line prints them without a traceback."""


class GearsError(Exception):
    """Base of every error that the engine raises on purpose."""


class InputError(GearsError, ValueError):
    """A setting, prompt or path cannot be used."""


class CheckpointError(InputError):
    """Weights or an asset are missing, damaged or do not fit the model."""


class EndpointError(GearsError):
    """The MLLM cannot be reached or rejects every request. It ends the run."""


class DeviceError(GearsError):
    """The GPU failed. The engine cannot be used again."""


class SearchError(GearsError):
    """One search produced no usable video. Other searches go on."""


class DeviceMemoryError(SearchError):
    """The GPU's memory ran out, even with every saving. The search's finished work is sound."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
