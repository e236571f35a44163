"""How a command that owns its process ends it."""

import subprocess
import sys

import psutil

PROGRAM = """
import atexit, sys, threading
from gears_engine.cli import main

atexit.register(print, "the handler ran")
threading.Thread(target=threading.Event().wait).start()
sys.argv = ["gears", "report", "absent"]
main()
"""


def test_a_failed_command_runs_the_exit_handlers_and_waits_for_no_thread(tmp_path):
    process = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert process.returncode == 2
    assert process.stdout == "the handler ran\n"


SUCCESS = """
import atexit, sys
from unittest.mock import patch
from gears_engine.cli import main
from gears_engine.cli.commands import generate

atexit.register(print, "the handler ran")
sys.argv = ["gears", "generate", "a cat", "--model=mini", "--out=run", *sys.argv[1:]]
with patch.object(generate, "_generate"):
    main()
print("Python went on")
"""


def test_a_run_skips_pythons_teardown_unless_the_users_code_may_need_it(tmp_path):
    def output(*flags):
        command = [sys.executable, "-c", SUCCESS, *flags]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=True).stdout

    assert output() == "the handler ran\n"
    (tmp_path / "own.py").write_text("log = open('log', 'w')\nlog.write('unflushed')\ndef score(*_): return 1")
    assert output("--reward=own.py:score") == "Python went on\nthe handler ran\n"
    assert (tmp_path / "log").read_text() == "unflushed"


DEAF = """
import os, signal, subprocess, sys, time
from gears_engine.cli import process

process._STOP_SECONDS = 0.1
process.take_over(status_after_signal=130)
child = subprocess.Popen(["sleep", "60"], start_new_session=True, stdout=subprocess.DEVNULL)
print(child.pid, flush=True)
signal.signal(signal.SIGINT, lambda *_: None)
os.kill(os.getpid(), signal.SIGINT)
time.sleep(60)
"""


def test_a_command_that_misses_its_interrupt_takes_its_child_processes_with_it():
    process = subprocess.run([sys.executable, "-c", DEAF], stdout=subprocess.PIPE, timeout=30)
    assert process.returncode == 130
    assert not psutil.pid_exists(int(process.stdout))
