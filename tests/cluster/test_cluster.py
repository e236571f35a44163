"""On a real Ray cluster of CPU workers, bound to loopback."""

import functools
import importlib.util
import os
import signal
import socket
import subprocess
import tempfile
from pathlib import Path
from unittest.mock import Mock

import pytest

from gears_engine import EndpointError, GearsError, InputError, Item
from gears_engine.cli import main
from gears_engine.cluster import Dispatcher, connected, dispatcher
from gears_engine.runs.folder import RunFolder
from gears_engine.runs.identity import Identity, Source
from gears_engine.runs.manifest import read_manifest
from gears_engine.runs.notes import read_failures
from gears_engine.runs.results import read_results
from tests.support.chat_server import HANG, ChatServer
from tests.support.runs import Run, contents, rewrite, tiny_flags, until
from tests.support.stub_worker import StubWorker

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")

KEY = "sk-kept-off-every-disk"


@pytest.fixture(scope="module")
def cluster():
    with connected(None, 4, on_cpu=True):
        import ray

        yield ray.get_runtime_context().gcs_address


@pytest.fixture
def dispatch(cluster, tmp_path):
    """Runs prompts on stub engines. Returns the prompts that are done, in order, and the errors of the others."""

    def dispatch(prompts, workers, **options):
        progress, items = Mock(), [Item(prompt, seed) for seed, prompt in enumerate(prompts)]
        with RunFolder(tmp_path / "run") as folder:
            Dispatcher(items, folder, {"device": "cpu", "notes": tmp_path, **options}, progress, StubWorker).run(
                workers
            )
        assert len(contents(folder.path)) == progress.committed.call_count
        assert list(folder.path.glob(".journal/*")) == []
        failures = {failure["prompt"]: failure["reason"] for failure in read_failures(folder.path).values()}
        assert failures == {call.args[0].prompt: str(call.args[1]) for call in progress.failed.call_args_list}
        return [record["prompt"] for record in read_results(folder.path)], failures

    return dispatch


def test_five_items_on_two_workers_do_not_wait_for_the_slowest(dispatch):
    done, failures = dispatch(["slow", "a", "b", "c", "last"], 2)
    assert (sorted(done), failures) == (["a", "b", "c", "last", "slow"], {})
    assert done[:2] == ["b", "c"]


def test_two_items_go_to_two_workers(dispatch):
    assert sorted(dispatch(["slow", "last"], 2)[0]) == ["last", "slow"]


def test_one_item_on_four_workers_loads_one_engine(dispatch, monkeypatch):
    opened, original = [], Dispatcher._open
    monkeypatch.setattr(Dispatcher, "_open", lambda *arguments: opened.append(original(*arguments)))
    assert (dispatch(["a"], 4), len(opened)) == ((["a"], {}), 1)


def test_an_item_that_kills_workers_fails_alone_after_three(dispatch, tmp_path):
    done, failures = dispatch(["poison", "a", "bad", "b"], 1)
    assert done == ["a", "b"]
    assert "3 workers" in failures["poison"]
    assert failures["bad"] == "ValueError: no such colour"
    assert len(list(tmp_path.glob("poisoned *"))) == 3


def test_a_worker_whose_device_failed_is_replaced_and_its_journal_handed_on(dispatch):
    assert dispatch(["device fault"], 1) == (["device fault"], {})


def test_a_worker_that_keeps_dying_ends_the_run(dispatch, monkeypatch):
    monkeypatch.setattr(dispatcher, "_LOSSES_IN_A_ROW", 2)
    with pytest.raises(GearsError, match="2 times in a row"):
        dispatch(["poison"], 1)


def test_a_run_goes_on_without_a_worker_that_cannot_load(dispatch):
    assert dispatch(["a", "b", "c"], 2, unloadable=1) == (["a", "b", "c"], {})


@pytest.mark.parametrize(("unloadable", "error"), [(2, InputError), (0, EndpointError)])
def test_the_error_of_the_last_worker_ends_the_run(dispatch, unloadable, error):
    with pytest.raises(error):
        dispatch(["no server"] * 3, 2, unloadable=unloadable)


def test_a_worker_whose_node_has_other_weights_makes_nothing(cluster, tmp_path):
    class OneStaleNode(StubWorker):
        def open(self, options, folder, code):
            ready = super().open(options, folder, code)
            weights = "stale" if self._engine._is_first("stale") else "current"
            return ready._replace(environment={**ready.environment, "fingerprints": {"model": weights}})

    identity = Identity(sources={"model": Source("/models/wan", fingerprint="current")})
    items = [Item("a", seed) for seed in range(4)]
    with RunFolder(tmp_path / "run", identity) as folder:
        Dispatcher(items, folder, {"device": "cpu", "notes": tmp_path}, Mock(), OneStaleNode).run(2)
    assert len(contents(folder.path)) == 4
    assert [each["fingerprints"] for each in read_manifest(folder.path)["environments"]] == [{"model": "current"}]


def test_a_local_ray_listens_on_loopback_and_has_no_process_for_usage_statistics(cluster):
    import ray

    assert cluster.startswith("127.0.0.1:")
    assert set(ray._private.worker._global_node.all_processes) >= {"raylet", "gcs_server"}
    assert "dashboard" not in ray._private.worker._global_node.all_processes


def use_stubs(notes):
    def run(self, workers, original=Dispatcher.run):
        self._options = {"device": "cpu", "notes": notes}
        original(self, workers)

    Dispatcher.__init__, Dispatcher.run = functools.partialmethod(Dispatcher.__init__, kind=StubWorker), run


def test_a_joined_cluster_outlives_a_stopped_run_and_gets_its_workers_back(cluster, tmp_path):
    import ray

    environment = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
    arguments = ["generate", "a", "slow", "--model=mini", "--device=cpu", f"--ray-address={cluster}"]
    stubs = functools.partial(use_stubs, tmp_path)
    with Run([*arguments, f"--out={tmp_path / 'run'}"], tmp_path / "log", stubs, **environment) as run:
        until(lambda: contents(tmp_path / "run") or not run.alive)
        os.kill(run.pid, signal.SIGTERM)
        assert run.wait(10) == 130, run.output
    assert "1 done" in run.output and "1 not done" in run.output
    until(lambda: ray.available_resources().get("CPU") == 4)


def test_a_wrong_address_is_an_error_at_once(tmp_path, capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for address, status, message in (
            (f"127.0.0.1:{unused.getsockname()[1]}", 1, "no Ray cluster answers"),
            ("head", 2, "HOST:PORT"),
        ):
            assert main(["generate", "a", f"--out={tmp_path}", f"--ray-address={address}"]) == status
            assert message in capsys.readouterr().err


def test_two_workers_equal_one_engine_also_when_they_are_killed(tiny_wan, tmp_path):
    def script(request):
        return HANG if stalled and "a crab" in request.text else rewrite(request)

    def workers():
        return [pid for pid, command in run.descendants().items() if command.startswith("ray::Worker")]

    stalled, out = False, tmp_path / "two"
    # Ray's sockets need a short path.
    with ChatServer(script) as server, tempfile.TemporaryDirectory() as ray_folder:
        prompts = ["a crab", "a koala", "a panda", "a kite", "rain"]
        command = ["generate", *prompts, f"--mllm-url={server.url}", *tiny_flags(tiny_wan)]
        environment = {"OPENAI_API_KEY": KEY, "RAY_TMPDIR": ray_folder, "HOME": ray_folder, "OMP_NUM_THREADS": "1"}
        with Run([*command, f"--out={tmp_path / 'one'}"], tmp_path / "log", one_thread, **environment) as run:
            assert run.wait() == 0, run.output

        stalled = True
        server.requests.clear()
        with Run([*command, f"--out={out}", "--gpus=2"], tmp_path / "log", **environment) as run:
            until(lambda: len(contents(out)) == 4 or not run.alive, 300)
            assert len(workers()) == 2, run.output
            for pid in workers():
                os.kill(pid, signal.SIGKILL)
            until(lambda: "1 items are redone" in run.output)
            stalled = False
            assert run.wait() == 0, run.output
            until(lambda: not run.descendants(), 10)

        assert contents(out) == contents(tmp_path / "one")
        assert "5 done, 0 done earlier, 0 failed" in run.output and "100%" in run.output
        assert len(read_manifest(out)["environments"]) == 1
        assert {request.headers["authorization"] for request in server.requests} == {f"Bearer {KEY}"}
        assert list(Path(ray_folder).glob("ray/session_latest/logs/raylet.out"))
        assert subprocess.run(["grep", "-rlD", "skip", KEY, ray_folder, tmp_path]).returncode == 1
        assert not Path(ray_folder, ".ray").exists()


def one_thread():
    import torch

    torch.set_num_threads(1)


def test_a_run_stopped_while_ray_starts_leaves_nothing_behind(tmp_path):
    arguments = ["generate", "a", "--model=mini", "--device=cpu", "--gpus=2", f"--out={tmp_path / 'run'}"]
    with Run(arguments, tmp_path / "log") as run:
        until(lambda: any(command.startswith("ray::") for command in run.descendants().values()))
        os.kill(run.pid, signal.SIGTERM)
        assert run.wait(10) == 130
        until(lambda: not run.descendants(), 5)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "SIGKILL"])
def test_a_stopped_run_leaves_no_ray_behind(tmp_path, stop):
    arguments = ["generate", "a", "slow", "--model=mini", "--device=cpu", "--gpus=2", f"--out={tmp_path / 'run'}"]
    with Run(arguments, tmp_path / "log", functools.partial(use_stubs, tmp_path)) as run:
        until(lambda: contents(tmp_path / "run") or not run.alive)
        assert any("raylet" in command for command in run.descendants().values())
        (os.killpg if stop == signal.SIGINT else os.kill)(run.pid, stop)
        assert run.wait(10) == (130 if stop == signal.SIGINT else -stop), run.output
        # After a kill, two agents that hold no GPU spend a minute trying to tell Ray of it.
        # Ray 2.50 gives them no titles, so there they go by their scripts.
        agents = ("ray::DashboardAgent", "ray::RuntimeEnvAgent", "/dashboard/agent.py", "/runtime_env/agent/main.py")
        late = agents if stop == signal.SIGKILL else ()

        def is_late(command):
            title_and_script = command.split("\0")[:3]
            return any(word.strip().endswith(late) for word in title_and_script)

        until(lambda: all(map(is_late, run.descendants().values())), 10)
        for pid in run.descendants():
            os.kill(pid, signal.SIGKILL)
