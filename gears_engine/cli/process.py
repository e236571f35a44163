"""Makes the process start and end promptly, whatever its threads are doing. Only for a command that owns it."""

import atexit
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from gears_engine.core import plugins

_STOP_SECONDS = 8
"""How long a command has to stop by itself after a signal."""
_KILL_SECONDS = 0.5
_SWITCH_SECONDS = 0.0005


@dataclass
class _Process:
    is_owned: bool = False
    skips_teardown: bool = False


_THIS = _Process()


def take_over(status_after_signal: int) -> None:
    """Prepare for `exit_now`, and see that SIGINT or SIGTERM ends the process within seconds.

    Python runs signal handlers on the main thread, which may be in a native call or may swallow the interrupt. So
    another thread listens, on a socket to which Python writes each signal's number as it arrives.
    """
    from tqdm import tqdm

    _THIS.is_owned = True
    tqdm.set_lock(threading.RLock())  # Its own lock is a semaphore, which `os._exit` would leak.

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach(), warn_on_full_buffer=False)
    watcher = threading.Thread(
        target=_exit_after_signal,
        args=(reader, status_after_signal),
        name="gears-stop",
        daemon=True,
    )
    watcher.start()


def is_owned() -> bool:
    return _THIS.is_owned


def switch_threads_often() -> None:
    """Each call into torch gives up the interpreter. Beside a busy thread, getting it back takes 5 ms by default."""
    if _THIS.is_owned:
        sys.setswitchinterval(_SWITCH_SECONDS)


def skip_teardown() -> None:
    """Let a command that has succeeded end with `exit_now` too. Python takes seconds to take torch apart.

    Not so after a user's own code has run, whose files and threads may count on the usual exit.
    """
    _THIS.skips_teardown = not plugins.is_any_loaded()


def skips_teardown() -> bool:
    return _THIS.skips_teardown


def exit_now(status: int) -> NoReturn:
    """Run the exit handlers and flush the output, but wait for no thread.

    Python's own exit would wait for downloads, and abort the process if the device's thread is still in torch.
    """
    _run_exit_handlers()
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


def _run_exit_handlers() -> None:
    """Such as Ray's, or those of a user's own method. Python has no public call for this.

    It is the only use of this private one. A Python without it skips the handlers, and a test then fails.
    """
    run_handlers = getattr(atexit, "_run_exitfuncs", None)
    if run_handlers is not None:
        run_handlers()


def _exit_after_signal(signals: socket.socket, status: int) -> None:
    while True:
        (number,) = signals.recv(1)
        if number in (signal.SIGINT, signal.SIGTERM):
            break
    time.sleep(_STOP_SECONDS)
    try:
        _kill_child_processes()
    finally:
        os._exit(status)


def _kill_child_processes() -> None:
    """Nothing has closed them. A local MLLM that is still loading would go on, and keep its GPU memory."""
    import psutil

    children = psutil.Process().children(recursive=True)
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    psutil.wait_procs(children, timeout=_KILL_SECONDS)
