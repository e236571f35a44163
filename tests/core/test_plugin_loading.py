import pickle
import random
import shutil
import sys

import pytest

from gears_engine import InputError
from gears_engine.core import plugin_code, plugins
from gears_engine.core.plugins import is_reference, load_plugin
from tests.support.own_code import forget_code


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files as an editor would between two commands."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(plugin_code, "node_folder", lambda: tmp_path / "node")

    def write(files):
        forget_code(tmp_path)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text.encode())

    yield write
    forget_code(tmp_path)


def test_only_module_and_name_is_a_reference():
    assert all(map(is_reference, ["a:b", "a.b:C.d", "my code/x-1.py:f", r"C:\code\x.py:f"]))
    assert not any(map(is_reference, ["gears", "org/model", "a:0.5", "a:", ":b", "a/b:c", r"C:\models", None]))


def test_a_file_is_loaded_once_and_displaces_no_module_of_its_name(write):
    write({"one/random.py": "made = object()", "two/random.py": "made = 2"})
    first = load_plugin("one/random.py:made", "method")
    assert first.value is load_plugin("./one/random.py:made", "method").value
    assert (first.label, load_plugin("two/random.py:made", "method").value) == ("random.py:made", 2)
    assert sys.modules["random"] is random


@pytest.mark.parametrize("reference", ["own/entry.py:value", "own.entry:value"])
def test_the_fingerprint_covers_the_users_imports_and_nothing_else(write, reference):
    helper = "helper" if ".py" in reference else ".helper"
    entry = f"import json, numpy\ndef value():\n    from {helper} import x\n    return x\n"
    write({"own/__init__.py": "", "own/entry.py": entry, "own/helper.py": "x = 1\n", "own/unused.py": ""})
    before = load_plugin(reference, "reward")
    assert before.value() == 1

    write({"own/unused.py": "y = 2", "own/helper.py": "x = 1\r\n"})
    assert load_plugin(reference, "reward").fingerprint == before.fingerprint
    write({"own/helper.py": "x = 2\n"})
    assert load_plugin(reference, "reward").fingerprint != before.fingerprint


@pytest.mark.parametrize("reference", ["own/entry.py:x", "own.entry:x"])
@pytest.mark.parametrize("there", ["the same", "other code", "nothing"])
def test_a_receiver_runs_the_senders_code(write, tmp_path, reference, there):
    helper = "helper" if ".py" in reference else ".helper"
    write({"own/__init__.py": "", "own/entry.py": f"from {helper} import x", "own/helper.py": "x = 1, __file__"})
    sent = load_plugin(reference, "method")
    shipped = pickle.dumps(plugins.shipments([reference]))

    write({"own/helper.py": "x = 2, __file__"} if there == "other code" else {})
    if there == "nothing":
        shutil.rmtree(tmp_path / "own")
    plugins.receive(pickle.loads(shipped))
    received = load_plugin(reference, "method")
    assert (received.value[0], received.fingerprint) == (1, sent.fingerprint)
    assert (received.value == sent.value) == (there == "the same")


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        ("gone.py:f", "gone.py does not exist"),
        ("gone_module:f", "neither installed nor in the current folder"),
        ("fine.py:g", "fine.py has no g"),
        ("slip.py:f", r"SyntaxError.*slip.py, line 1"),
        ("needy.py:f", "No module named 'not_installed_here'"),
        ("script.py:f", "SystemExit"),
        ("fine.py", "MODULE:NAME"),
    ],
)
def test_a_plugin_that_does_not_load_is_refused_with_its_cause(write, reference, cause):
    write({"fine.py": "f = 1", "slip.py": "def f(:", "needy.py": "import not_installed_here"})
    write({"script.py": "raise SystemExit(3)"})
    with pytest.raises(InputError, match=cause):
        load_plugin(reference, "method")
