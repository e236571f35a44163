"""Every example in the README and the docs, as the page has it, on `mini` and other stand-ins."""

import functools
import importlib.metadata
import re
import shutil
import tomllib
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import openai
import pytest

from gears_engine import ChatDiagnoser, Engine
from gears_engine.models import families, videoalign
from gears_engine.search import METHODS
from tests.support import pages
from tests.support.chat_server import ChatServer
from tests.support.served import served, small_engine
from tests.support.stand_ins import CLIS, PROMPT, ROOT, SERVER_IN_THE_DOCS, Programs, call
from tests.support.videoalign import save_tiny_videoalign

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# The languages that a fenced block may have. Output is shown, and the others are run or read.
SHELL = ("sh", "bash", "")
PROMPT_FILES = ("csv", "tsv", "jsonl")
OUTPUT = ("text", "json")

VBENCH_SUITES = (
    "VBench/prompts/prompts_per_dimension/color.txt",
    "VBench/VBench-2.0/prompts/prompt/Composition.txt",
)
TINY = {"device": "cpu", "steps": 2, "frames": 5, "size": (32, 32)}


def for_each_page(chosen):
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


def blocks_in(languages, page):
    return [block for block in pages.blocks(page) if block.language in languages]


def pages_with(*languages):
    return for_each_page([page for page in PAGES if blocks_in(languages, page)])


@pytest.fixture
def mllm_url(tmp_path, monkeypatch):
    """A server for the examples to ask. They run in an empty folder, and cannot reach the hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def rewrite(request):
        prompt = "a koala playing piano" if "koala" in request.text else PROMPT
        return f"{prompt}, smoothly and in sharp detail"

    with ChatServer(rewrite) as server:
        yield server.url


@pytest.fixture
def server_url(tmp_path):
    """Gives the address of a server, which starts when an example first needs one."""
    with ExitStack() as resources:

        @functools.cache
        def server_url():
            engine = resources.enter_context(small_engine())
            return resources.enter_context(served(engine, tmp_path / "served")).url

        yield server_url


@pytest.fixture
def small_models(mllm_url, server_url, tmp_path, monkeypatch):
    """Whatever model, MLLM or reward a Python example names, it gets a small one."""
    from_pretrained = Engine.from_pretrained
    connect = ChatDiagnoser.__init__
    load_reward = videoalign.load_videoalign

    def open_mini(model=None, mllm_model=None, **options):
        return from_pretrained("mini", **{**options, **TINY})

    def connect_to_ours(self, url, model=None, *arguments, **options):
        connect(self, mllm_url, None, *arguments, **options)

    def load_tiny_reward(source, device, dtype):
        folder, template = save_tiny_videoalign(tmp_path / "reward")
        return load_reward(str(folder), device, dtype, template)

    def client_of_ours(base_url, api_key, client=openai.OpenAI):
        assert base_url == f"http://{SERVER_IN_THE_DOCS}/v1"
        return client(base_url=f"{server_url()}/v1", api_key=api_key)

    monkeypatch.setattr(openai, "OpenAI", client_of_ours)
    monkeypatch.setattr(Engine, "from_pretrained", open_mini)
    monkeypatch.setattr(ChatDiagnoser, "__init__", connect_to_ours)
    monkeypatch.setattr(videoalign, "load_videoalign", load_tiny_reward)


@for_each_page(PAGES)
def test_no_block_is_in_a_language_that_nothing_runs(page):
    found = pages.blocks(page)
    fences = re.findall(r"^ *```", page.read_text(encoding="utf-8"), re.MULTILINE)
    assert 2 * len(found) == len(fences)
    assert {block.language for block in found} <= {"python", *SHELL, *PROMPT_FILES, *OUTPUT}


@pages_with("python")
def test_the_python_examples_run(page, small_models, monkeypatch):
    """A page's blocks build on each other. One that starts the command line is given the page's own method."""
    namespace = {"__name__": "__main__"}
    monkeypatch.setattr("gears_engine.cli.main", run_command_line)
    monkeypatch.setattr(families, "FAMILIES", list(families.FAMILIES))  # A page may add to either registry.
    with mock.patch.dict(METHODS):
        for block in blocks_in(["python"], page):
            padding = "\n" * (block.line - 1)  # A traceback then gives the line in the page.
            source = padding + block.text.replace('"cuda"', '"cpu"')
            try:
                exec(compile(source, page, "exec"), namespace)
            except SystemExit as ending:
                assert ending.code == 0


def run_command_line(main=CLIS["gears"].main):
    """In place of `main()`, which would read pytest's arguments and take over its process."""
    newest_method = list(METHODS)[-1]
    return main(["generate", PROMPT, "--model=mini", "--steps=2", f"--method={newest_method}", "--out=run"])


@pytest.mark.skipif(not (shutil.which("bash") and shutil.which("make")), reason="needs bash and make")
@pages_with(*SHELL)
def test_the_shell_examples_run(page, mllm_url, server_url):
    for suite in map(Path, VBENCH_SUITES):
        suite.parent.mkdir(parents=True)
        suite.write_text(PROMPT)
    script = "".join(block.text for block in blocks_in(SHELL, page))
    programs = mock.Mock(wraps=Programs(mllm_url, server_url))
    pages.run_shell(script, programs, variables={"SLURM_ARRAY_TASK_ID": 0})
    assert programs.called


@pages_with(*PROMPT_FILES)
def test_the_example_prompt_files_are_read(page, tmp_path):
    for block in blocks_in(PROMPT_FILES, page):
        file = tmp_path / f"prompts.{block.language}"
        file.write_text(block.text, encoding="utf-8")
        call("gears", ["generate", f"--prompts={file}", "--dry-run"])


@for_each_page(PAGES)
def test_the_commands_and_flags_in_the_prose_exist(page):
    for span in pages.code_spans(page):
        words = span.split()
        if len(words) < 2 or words[0] not in CLIS:
            continue
        program, command = words[:2]
        asking_for_help = ["--help"] if command.startswith("-") else [command, "--help"]
        assert flags_in(span) <= flags_in(call(program, asking_for_help)), span


def flags_in(text):
    return set(re.findall(r"--[\w-]+", text))


@for_each_page([*PAGES, ROOT / "CHANGELOG.md"])
def test_every_relative_link_and_anchor_resolves(page):
    assert pages.broken_links(page) == []


def test_a_link_to_a_missing_file_or_heading_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# A folder's `run.json`\n## Twice\n## Twice\n```sh\n# comment\n```\n")
    good = ["other.md", "other.md#a-folders-runjson", "other.md#twice-1", "#here", "https://example.com/x"]
    bad = ["gone.md", "other.md#here", "other.md#twice-2", "other.md#comment", "#twice"]
    links = " ".join(f"[a\nlink]({address})" for address in good + bad)
    page = tmp_path / "page.md"
    page.write_text(f"# Here\n{links} `[code](not-a-link.md)`\n\n| Table |\n|---|\n| ![image](gone.svg) |\n")
    assert pages.broken_links(page) == [*bad, "gone.svg"]


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    unlinked = [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name})" not in readme]
    assert unlinked == []


def test_the_architecture_page_has_the_layers_that_lint_enforces():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    (layers,) = [contract["layers"] for contract in contracts if contract.get("containers") == ["gears_engine"]]
    enforced = {}
    for number, layer in enumerate(layers, start=1):
        label = f"{number}, shared" if ":" in layer else str(number)
        for package in re.findall(r"\w+", layer):
            enforced[package] = label

    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (\d[^|]*) \| \[`(\w+)`\]", page, re.MULTILINE)
    assert {package: label for label, package in rows} == enforced


@pytest.mark.parametrize("program", CLIS)
def test_each_program_gives_its_version(program):
    assert call(program, ["--version"]) == f"{program} {importlib.metadata.version('gears-engine')}\n"
