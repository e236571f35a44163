"""A user's own method and reward through the command, and what a run records of them."""

import json
import shutil
import sys

import pytest

from gears_engine.cli import main
from gears_engine.runs.manifest import read_manifest
from tests.support.own_code import forget_code, save_own_code
from tests.support.scripted_runs import World, files_in


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    world = World(tmp_path)
    world.flags = save_own_code(tmp_path / "code")
    yield world
    forget_code(tmp_path)


def test_a_run_records_the_code_and_its_settings_and_follows_the_files_when_they_move(world, tmp_path):
    assert world.generate("a cat", *world.flags, "--set=drafts=3") == 0
    manifest = read_manifest(world.out)
    assert (manifest["settings"]["method"], manifest["settings"]["set"]) == ("method.py:few", {"drafts": 3})
    assert manifest["sources"]["method"]["fingerprint"] != manifest["sources"]["reward"]["fingerprint"]
    (record,) = world.records().values()
    assert (record["method"], len(record["candidates"])) == ("method.py:few", 3)

    forget_code(tmp_path)
    shutil.rmtree(tmp_path / "code")
    moved = save_own_code(tmp_path / "elsewhere")
    assert (world.generate("a cat", "a dog", *moved, "--set=drafts=3"), world.searched) == (0, ["a dog"])
    assert world.generate("a cat", *moved, "--set=drafts=4") == 2
    assert "{'drafts': 3}" in world.messages


@pytest.mark.parametrize(("file", "part"), [("method", "method"), ("lengths", "method"), ("reward", "reward")])
def test_changed_code_is_not_mixed_into_a_run(world, tmp_path, file, part):
    world.generate("a cat", *world.flags)
    before = files_in(world.out)
    forget_code(tmp_path)
    with (tmp_path / "code" / f"{file}.py").open("a") as source:
        source.write("EXTRA = 1\n")
    assert world.generate("a cat", "a dog", *world.flags) == 2
    assert f"{part} has changed" in world.messages
    assert files_in(world.out) == before


def test_nothing_is_imported_because_a_folder_or_a_prompt_file_names_it(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "code")
    for name in ("method.py", "reward.py"):
        with (tmp_path / "code" / name).open("a") as source:
            source.write("open('imported', 'w').close()\n")
    world.generate("a cat", *world.flags)
    (tmp_path / "code/imported").unlink()
    forget_code(tmp_path)

    (tmp_path / "p.json").write_text(
        json.dumps([{"prompt": "a", "method": "method.py:few", "reward": "reward:colours"}])
    )
    assert world.generate("--prompts", tmp_path / "p.json") == 2
    assert world.generate("--prompts", tmp_path / "p.json", "--dry-run") == 2
    assert world.generate("--prompts", tmp_path / "p.json", out=tmp_path / "another") == 0
    assert main(["report", str(world.out)]) == 0
    assert not (tmp_path / "code/imported").exists()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--set=drafts=many", "drafts"), ("--set=draft=1", "drafts"), ("--reward=gone.py:f", "does not exist")],
)
def test_a_mistake_is_refused_before_anything_is_made(world, flag, cause):
    assert world.generate("a cat", *world.flags, flag) == 2
    assert cause in world.messages
    assert not world.out.exists()
