"""What all commands share: dispatch, messages without tracebacks, signals and exit statuses."""

import argparse
import importlib
import logging
import os
import pkgutil
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

from gears_engine.cli import process
from gears_engine.core.errors import InputError, explain
from gears_engine.core.stages import is_for_the_terminal, stage, terminal_level

FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130


def say(message: str) -> None:
    """Write a line to standard error, above the progress bar if there is one."""
    from tqdm import tqdm

    tqdm.write(message, file=sys.stderr)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


class _Version(argparse.Action):
    """Looks the version up only when it is asked for, which takes longer than printing the help."""

    def __init__(self, option_strings: Sequence[str], dest: str) -> None:
        super().__init__(option_strings, argparse.SUPPRESS, nargs=0, help="show the version and exit")

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import PackageNotFoundError, version

        try:
            print(parser.prog, version("gears-engine"))
        except PackageNotFoundError:
            print(parser.prog, "from a source tree that is not installed")
        parser.exit()


def run(parser: argparse.ArgumentParser, package: ModuleType, argv: Sequence[str] | None) -> int:
    """Run the command that `argv` names, and return its exit status.

    Each module of `package` is a command, with a docstring, `add_arguments(parser)` and `run(arguments)`.
    Without `argv` the process is taken to be the command's own, and a failure or a signal ends it at once.
    """
    parser.add_argument("--version", action=_Version)
    commands = _add_commands(parser, package)
    arguments = parser.parse_args(argv)

    owns_process = argv is None
    with _showing_log_messages(), _interrupting_on_sigterm():
        if owns_process:
            process.take_over(status_after_signal=INTERRUPTED)
        try:
            with stage("the whole command"):
                status = commands[arguments.command].run(arguments) or 0
            if not process.skips_teardown():
                return status
        except KeyboardInterrupt:
            say(f"{parser.prog}: stopped")
            status = INTERRUPTED
        except BrokenPipeError:
            _discard_output()
            status = FAILED
        except Exception as error:
            if os.environ.get("GEARS_TRACEBACK"):
                raise
            say(f"{parser.prog}: {explain(error)}")
            status = BAD_INPUT if isinstance(error, InputError) else FAILED
    if owns_process:
        process.exit_now(status)
    return status


def _add_commands(parser: argparse.ArgumentParser, package: ModuleType) -> dict[str, ModuleType]:
    subparsers = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    commands = {}
    for found in pkgutil.iter_modules(package.__path__):
        module = importlib.import_module(f"{package.__name__}.{found.name}")
        name = found.name.replace("_", "-")
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(subparser)
        commands[name] = module
    return commands


@contextmanager
def _showing_log_messages() -> Iterator[None]:
    logger = logging.getLogger("gears_engine")
    handler = _Messages()
    handler.addFilter(is_for_the_terminal)
    logger.setLevel(terminal_level())
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def _interrupting_on_sigterm() -> Iterator[None]:
    """Schedulers send SIGTERM before they kill a job. It stops a run as cleanly as Ctrl-C."""
    former_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, former_handler)


def _discard_output() -> None:
    """Its reader has gone, as after `| head`, so the last flush would fail again."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, sys.stdout.fileno())
