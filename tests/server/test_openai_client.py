"""The API as OpenAI's own client sees it."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from PIL import Image

from gears_engine import Item
from gears_engine.core.video import encode_video, read_video
from gears_engine.server.schemas import Video
from tests.support.served import PROMPT, WAIT, eventually, job_files, png, served

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API:DeprecationWarning")


def client_of(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


@pytest.fixture
def videos(server):
    with client_of(server) as client:
        yield client.videos


def test_it_creates_polls_downloads_and_deletes(videos, server, engine, tmp_path):
    settings = {"population": 3, "checkpoints": [1.0, 0.5], "diagnosis": False}
    video = videos.create_and_poll(
        model="mini",
        prompt=PROMPT,
        seconds="1",
        size="48x32",
        input_reference=("photo.png", png(), "image/png"),
        extra_body={"seed": 2**62 + 1, "negative_prompt": "blue", **settings},
    )
    item = Item(PROMPT, 2**62 + 1, negative_prompt="blue", image=png())
    expected = engine.generate(item, frames=9, size=(48, 32), **settings)

    assert (video.status, video.progress, video.seconds, video.size) == ("completed", 100, "1", "48x32")
    assert (video.winner, video.scores["total"], video.nfe) == (expected.winner, expected.scores.total, expected.nfe)
    assert [each["id"] for each in video.candidates] == [each.id for each in expected.candidates]
    assert video.created_at <= video.completed_at and video.expires_at is None
    videos.download_content(video.id).write_to_file(tmp_path / "video.mp4")
    assert (tmp_path / "video.mp4").read_bytes() == encode_video(expected.video, 8, "mp4")

    def picture(variant):
        return np.array(Image.open(io.BytesIO(videos.download_content(video.id, variant=variant).read())))

    frames, _ = read_video(tmp_path / "video.mp4")
    assert np.abs(picture("thumbnail").astype(int) - frames[4]).mean() < 8
    assert picture("spritesheet").shape == (32, 8 * 48, 3)

    deleted = videos.delete(video.id)
    assert (deleted.id, deleted.deleted, deleted.object) == (video.id, True, "video.deleted")
    assert job_files(server.folder) == []
    assert (server.folder / "results.jsonl").read_text() == ""
    for call in (videos.retrieve, videos.download_content, videos.delete):
        with pytest.raises(openai.NotFoundError, match="there is no video"):
            call(video.id)


def test_it_pages_both_ways_also_while_it_deletes(videos):
    ids = [videos.create(prompt=PROMPT, extra_body={"method": "base", "seed": seed}).id for seed in range(7)]
    first = videos.list(limit=3)
    assert ([video.id for video in first.data], first.has_more) == (ids[:3:-1], True)
    assert videos.list(limit=7).has_more is False
    assert [video.id for video in videos.list(limit=3, order="asc")] == ids

    deleted = [videos.delete(video.id).id for video in videos.list(limit=2)]
    assert deleted == ids[::-1]
    assert videos.list().data == []


def test_a_failed_job_is_returned_with_its_reason_and_harms_no_other(videos):
    before = videos.create(prompt=PROMPT)
    failed = videos.create_and_poll(prompt="a broken circle")
    assert (failed.status, failed.error.code) == ("failed", "search_failed")
    assert "cannot mend a broken circle" in failed.error.message
    with pytest.raises(openai.NotFoundError, match="this job failed"):
        videos.download_content(failed.id)
    assert videos.poll(before.id).status == videos.create_and_poll(prompt=PROMPT).status == "completed"


def test_a_running_job_shows_its_progress_and_candidates(videos, server, gate):
    video = videos.create(prompt="a held circle", extra_body={"keep_candidates": True})
    eventually(lambda: gate.waiting and len(videos.retrieve(video.id).candidates) == 2)

    running = videos.retrieve(video.id)
    assert (running.status, running.scores) == ("in_progress", None)
    with pytest.raises(openai.NotFoundError, match="not ready"):
        videos.download_content(video.id)
    early = videos.download_content(video.id, extra_query={"candidate": "c1"}).read()

    gate.release()
    finished = videos.poll(video.id)
    drafts_nfe = 2 * 4 * 2
    assert running.progress == 100 * drafts_nfe // finished.nfe
    assert videos.download_content(video.id, extra_query={"candidate": "c1"}).read() == early
    for reply in (running.to_dict(), server.job(video.id)):
        assert Video.model_validate(reply).model_dump(exclude_unset=True) == reply


def test_its_polling_is_answered_at_the_end_but_within_its_timeout(server, gate):
    job_id = server.start("a held circle")
    with client_of(server) as client, ThreadPoolExecutor(1) as thread:
        impatient = {"timeout": 4, "extra_headers": {"X-Stainless-Poll-Helper": "true"}}
        assert client.videos.retrieve(job_id, **impatient).status in ("queued", "in_progress")
        polling = thread.submit(client.videos.poll, job_id)
        eventually(lambda: server.service.jobs.table.get(job_id).search.waiters)
        gate.release()
        assert polling.result(WAIT).status == "completed"


def test_its_errors_name_the_field(videos):
    with pytest.raises(openai.BadRequestError, match="did you mean population") as refusal:
        videos.create(prompt=PROMPT, extra_body={"populaton": 3})
    assert (refusal.value.param, refusal.value.code) == ("populaton", "unknown_parameter")
    with pytest.raises(openai.NotFoundError, match="only the model 'mini'"):
        videos.create(prompt=PROMPT, model="sora-2")


def test_it_sends_the_key(engine, tmp_path):
    with served(engine, tmp_path, key="secret") as server:
        with client_of(server, "secret") as client:
            assert [model.id for model in client.models.list()] == [client.models.retrieve("mini").id] == ["mini"]
        with client_of(server, "secre") as client, pytest.raises(openai.AuthenticationError):
            client.videos.create(prompt=PROMPT)
