"""Items that arrive one by one, with their own settings, and can be removed. The engine is played by hand."""

import queue
import threading
from concurrent.futures import Future
from contextlib import contextmanager

import numpy as np
import pytest

from gears_engine import CheckpointError, EndpointError, InputError, Item, SearchError
from gears_engine.runs.folder import RunFolder
from gears_engine.runs.identity import Identity
from gears_engine.runs.layout import item_name
from gears_engine.runs.notes import read_failures
from gears_engine.runs.results import read_results
from gears_engine.runs.runner import Observer, Runner
from gears_engine.startup.background import finished, in_background
from tests.support.scripted_runs import files_in
from tests.support.stub_worker import result

WAIT = 30
PHOTO = np.full((4, 4, 3), 9, np.uint8)


class Search(Future):
    def __init__(self, item, journal, keywords):
        super().__init__()
        self.item, self.journal, self.keywords = item, journal, keywords

    def finish(self):
        self.set_result(result(self.item))


class ByHand(Observer):
    def __init__(self):
        self.environment = {"device": "a hand"}
        self.ready = finished(None)
        self._searches = queue.Queue()
        self._endings = queue.Queue()

    def window(self):
        return 2

    def submit(self, item, journal, **keywords):
        if keywords.get("steps") == -1:
            raise InputError("steps must be positive")
        search = Search(item, journal, keywords)
        self._searches.put(search)
        return search

    def committed(self, item, record):
        self._endings.put(item.prompt)

    def failed(self, item, error):
        self._endings.put(f"{item.prompt} failed")

    def next_search(self):
        return self._searches.get(timeout=WAIT)

    def next_ending(self):
        return self._endings.get(timeout=WAIT)


@pytest.fixture
def engine():
    return ByHand()


@pytest.fixture
def runner(engine, tmp_path):
    with RunFolder(tmp_path) as folder:
        yield Runner(engine, folder, observer=engine)


@contextmanager
def serving(runner):
    running = in_background(lambda: runner.run(until_stopped=True), "runner")
    try:
        yield running
    finally:
        runner.stop()
        running.exception(WAIT)


def item_files(folder):
    return sorted(path for path in files_in(folder) if not path.startswith((".state", "run.json", "results.jsonl")))


def test_items_wait_for_the_window_unless_they_are_wanted_at_once(runner, engine, tmp_path):
    with serving(runner):
        runner.add(Item("a", 0))
        runner.add(Item("b", 0), {"steps": 3}, on_event=print)
        runner.add(Item("c", 0))
        a, b = engine.next_search(), engine.next_search()
        runner.add(Item("urgent", 0), at_once=True)
        urgent = engine.next_search()
        assert (b.keywords, urgent.item.prompt) == ({"steps": 3, "on_event": print}, "urgent")
        with pytest.raises(InputError, match="added already"):
            runner.add(Item("c", 0))

        b.finish()
        for search in (engine.next_search(), urgent, a):  # The urgent one keeps no other out.
            search.finish()
        assert [engine.next_ending() for _ in range(4)] == ["b", "c", "urgent", "a"]
    assert [record["settings"] for record in read_results(tmp_path)] == [{"steps": 3}, {}, {}, {}]


def test_a_bad_item_harms_no_other(runner, engine, tmp_path):
    with serving(runner):
        runner.add(Item("refused", 0), {"steps": -1})
        runner.add(Item("broken", 0))
        runner.add(Item("fine", 0))
        engine.next_search().set_exception(SearchError("no video"))
        engine.next_search().finish()
        assert [engine.next_ending() for _ in range(3)] == ["refused failed", "broken failed", "fine"]
    assert {failure["reason"] for failure in read_failures(tmp_path).values()} == {"steps must be positive", "no video"}


def test_a_removed_item_leaves_nothing_in_whatever_state_it_was(runner, engine, tmp_path):
    with serving(runner):
        names = [
            runner.add(Item(prompt, 0, image=PHOTO)) for prompt in ("done", "failed", "running", "kept", "waiting")
        ]
        engine.next_search().finish()
        engine.next_search().set_exception(SearchError("no video"))
        running, kept = engine.next_search(), engine.next_search()
        running.journal.write("draft", b"work")

        runner.remove(name for name in names if not name.startswith("kept"))
        running.journal.write("late", b"work")
        assert running.cancelled()
        kept.finish()
        assert [engine.next_ending() for _ in range(3)] == ["done", "failed failed", "kept"]
        kept.journal.write("late", b"work")
        (record,) = read_results(tmp_path)
        assert item_files(tmp_path) == sorted([record["video"], record["image"]["file"], record["image"]["preview"]])

        runner.remove([item_name(kept.item)])
        assert (item_files(tmp_path), list(read_results(tmp_path))) == ([], [])
        with pytest.raises(InputError, match="not the name of an item"):
            runner.remove(["../videos"])


def test_an_item_that_is_removed_while_its_video_is_encoded_is_not_committed(runner, engine, tmp_path, monkeypatch):
    from gears_engine.runs import runner as module

    pack = module.pack
    monkeypatch.setattr(module, "pack", lambda done: runner.remove([item_name(done.item)]) or pack(done))
    runner.add(Item("a", 0))
    threading.Thread(target=lambda: engine.next_search().finish()).start()
    runner.run()
    assert (item_files(tmp_path), list(read_results(tmp_path))) == ([], [])


def test_a_fault_keeps_finished_work_and_the_next_run_goes_on_from_the_journal(runner, engine, tmp_path):
    engine.ready = Future()  # It holds the runner back until both searches have ended.
    runner.add(Item("interrupted", 0))
    runner.add(Item("finished", 0))
    running = in_background(runner.run, "runner")
    interrupted, other = engine.next_search(), engine.next_search()
    interrupted.journal.write("draft", b"work")
    interrupted.set_exception(EndpointError("the server is gone"))
    other.finish()
    engine.ready.set_result(None)
    assert isinstance(running.exception(WAIT), EndpointError)
    assert ([record["prompt"] for record in read_results(tmp_path)], read_failures(tmp_path)) == (["finished"], {})

    running = in_background(runner.run, "runner")
    again = engine.next_search()
    assert again.journal.entries == {"draft": b"work"}
    again.finish()
    running.result(WAIT)
    assert len(list(read_results(tmp_path))) == 2


@pytest.mark.parametrize("search_fails_first", [False, True])
def test_an_engine_that_fails_to_load_ends_the_run_and_keeps_the_drafts(runner, engine, tmp_path, search_fails_first):
    engine.ready = Future()
    name = runner.add(Item("a", 0))
    running = in_background(runner.run, "runner")
    search = engine.next_search()
    search.journal.write("draft", b"work")
    if search_fails_first:
        search.set_exception(CheckpointError("the reward is damaged"))
    engine.ready.set_exception(CheckpointError("the reward is damaged"))
    assert isinstance(running.exception(WAIT), CheckpointError)
    assert item_files(tmp_path) == [f".journal/{name}/draft"]


def test_only_images_that_nothing_needs_are_swept_away(tmp_path):
    done, failed, expected, orphan = (Item("a", 0, image=PHOTO + shade) for shade in range(4))
    with RunFolder(tmp_path) as folder:
        for item in (done, failed, expected, orphan):
            folder.keep_image(item)
        folder.add(result(done))
        folder.fail(failed, SearchError("no video"))
    (tmp_path / "images/mine.png").touch()

    with RunFolder(tmp_path) as folder:
        folder.expect(expected)
        folder.remove_unused_images()
    left = {path.name.partition(".")[0] for path in tmp_path.glob("images/*")}
    assert left == {"mine", done.image.digest, failed.image.digest, expected.image.digest}


def test_a_folder_with_an_accepted_job_keeps_its_settings(tmp_path):
    for steps in (1, 2):
        RunFolder(tmp_path, Identity({"steps": steps})).close()
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/video_1.json").write_text("{}")
    with pytest.raises(InputError, match="steps was 2, not 3"):
        RunFolder(tmp_path, Identity({"steps": 3}))
