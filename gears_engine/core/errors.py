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


class ClosedError(GearsError):
    """The engine was closed before or during the call."""

    def __init__(self, message: str = "the engine is closed") -> None:
        super().__init__(message)


class SearchError(GearsError):
    """One search produced no usable video. Other searches go on."""


class DeviceMemoryError(SearchError):
    """The GPU's memory ran out, even with every saving. The search's finished work is sound."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def explain(error: BaseException) -> str:
    """An error as a user is told of it. One that nobody foresaw needs its type to make sense."""
    if isinstance(error, GearsError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error} (set GEARS_TRACEBACK=1 to see where)"


def explained(error: BaseException, culprit: str, kind: type[GearsError] = SearchError) -> GearsError:
    """An error of our own `kind` that says what `culprit` raised, and has that as its cause."""
    name = type(error).__name__
    message = first_line(error)
    ours = kind(f"{culprit} raised {name}" if message == name else f"{culprit} raised {name}: {message}")
    ours.__cause__ = error
    return ours
