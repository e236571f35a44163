"""What all commands share: dispatch, messages without tracebacks, signals and exit statuses."""

import argparse
import importlib
import logging
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from types import ModuleType

from gears_engine.errors import GearsError, InputError

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def say(message: str) -> None:
    from tqdm import tqdm

    tqdm.write(message, file=sys.stderr)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def run(parser: argparse.ArgumentParser, package: ModuleType, argv: Sequence[str] | None) -> int:
    """Each module of `package` is a command, with a docstring, `add_arguments(parser)` and `run(arguments)`."""
    names = [module.name for module in pkgutil.iter_modules(package.__path__)]
    commands = {name.replace("_", "-"): importlib.import_module(f"{package.__name__}.{name}") for name in names}
    subparsers = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    for name, module in commands.items():
        module.add_arguments(
            subparsers.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    arguments = parser.parse_args(argv)

    logger, messages = logging.getLogger("gears_engine"), _Messages()
    logger.setLevel(logging.INFO)
    logger.addHandler(messages)
    # Schedulers send SIGTERM before they kill a job. It stops a run as cleanly as Ctrl-C.
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return commands[arguments.command].run(arguments) or 0
    except KeyboardInterrupt:
        say(f"{parser.prog}: stopped")
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except Exception as error:
        if os.environ.get("GEARS_TRACEBACK"):
            raise
        say(f"{parser.prog}: {explain(error)}")
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
        logger.removeHandler(messages)


def explain(error: Exception) -> str:
    if isinstance(error, GearsError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error} (set GEARS_TRACEBACK=1 to see where)"
