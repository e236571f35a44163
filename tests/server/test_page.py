"""The pages at / and /docs, in Chromium, against a real server."""

from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from gears_engine.server.limits import Limits
from tests.support.browser import MARKUP, browser  # noqa: F401
from tests.support.served import PROMPT, eventually, job_files, png, served

expect.set_options(timeout=20_000)


@pytest.fixture
def visit(browser):  # noqa: F811
    """Opens a server's page. Afterwards, it must have thrown nothing and have asked no one else."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(20_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))

        def visit(server, path="/"):
            own = (server.url, f"blob:{server.url}", "data:")
            page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
            page.goto(server.url + path)
            return page

        yield visit
    assert not faults


def generate(page, prompt):
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_role("button", name="Generate").click()


def expect_playing(page, selector):
    page.locator(selector).first.scroll_into_view_if_needed()
    eventually(lambda: page.locator(selector).first.evaluate("video => video.currentTime > 0"))


def test_a_search_is_started_watched_and_downloaded_behind_a_key(engine, gate, visit, tmp_path):
    with served(engine, tmp_path / "jobs", key="secret") as server:
        page = visit(server)
        for key in ("wrong", "secret"):
            page.get_by_label("This server needs its key").fill(key)
            page.get_by_role("button", name="Unlock").click()
            expect(page.get_by_text("That is not the server's key")).to_be_visible(visible=key == "wrong")

        prompt = f"a held circle\n{MARKUP}"
        page.locator("#image").set_input_files({"name": "<b>.png", "mimeType": "image/png", "buffer": png()})
        page.get_by_label("Seed").fill(str(2**62 + 1))
        generate(page, prompt)

        rows = page.locator(".candidates tbody tr")
        expect(rows).to_have_count(2)
        expect(page.get_by_role("status")).to_contain_text("Searching")
        expect(page.get_by_text("the best so far")).to_be_visible()
        expect(page.get_by_role("link", name="Download")).to_be_hidden()
        expect_playing(page, "td video")

        gate.release()
        expect(page.get_by_role("status")).to_have_text("Done")
        (job,) = server.all_jobs()
        assert (job["prompt"], job["seed"]) == (prompt, 2**62 + 1)
        expect(rows).to_have_count(len(job["candidates"]))
        expect(page.locator("tr.won")).to_contain_text(job["winner"])
        expect(page.locator(".candidates ins").first).to_be_visible()
        expect_playing(page, ".in-step video")
        assert page.get_by_alt_text("The first frame").evaluate("image => image.decode().then(() => image.width)")

        assert page.locator("article h2").text_content() == prompt
        expect(page.locator("#jobs .completed")).to_have_count(1)
        assert page.locator("#jobs .prompt").text_content() == prompt
        assert page.locator("#x").count() == 0

        with page.expect_download() as download:
            page.get_by_role("link", name="Download").click()
        assert download.value.path().read_bytes() == server.download(job["id"])

        page.reload()
        expect(page.locator("tr.won")).to_be_visible()


def test_a_refusal_a_failure_and_a_cancellation_are_shown(server, gate, visit):
    page = visit(server)
    page.get_by_label("Size").fill("33x32")
    generate(page, PROMPT)
    expect(page.get_by_role("alert")).to_contain_text("width must be a multiple of 16")

    page.get_by_label("Size").fill("")
    generate(page, "a broken <b id=x>circle</b>")
    expect(page.locator("#job-error")).to_contain_text("cannot mend a broken <b id=x>circle</b>")
    expect(page.get_by_role("alert")).to_be_hidden()
    page.get_by_role("button", name="Delete").click()

    generate(page, "a held circle")
    expect(page.locator(".candidates tbody tr")).to_have_count(2)
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#job")).to_be_hidden()
    eventually(lambda: not gate.waiting)
    assert job_files(server.folder) == []


def test_the_page_follows_a_job_through_a_restart(engine, gate, visit, tmp_path):
    """Its candidates are too many to keep here, so it is followed by their scores alone."""
    limits = Limits(held_video_bytes=2 * 5 * 32 * 32 * 3)
    with served(engine, tmp_path, limits=limits) as server:
        page = visit(server)
        generate(page, "a held circle")
        expect(page.locator(".candidates tbody tr")).to_have_count(2)
    expect(page.get_by_role("status")).to_have_text("Reconnecting")

    gate.release()
    with served(engine, tmp_path, port=urlsplit(server.url).port):
        expect(page.get_by_role("status")).to_have_text("Done")
        expect_playing(page, "article > video")
        assert page.locator("video").count() == 1


def test_the_api_is_described_without_a_network(shared_server, visit):
    page = visit(shared_server, "/docs")
    creation = page.locator(".operation", has_text="POST /v1/videos")
    for field in ("input_reference", "time_limit", "Idempotency-Key"):
        expect(creation.get_by_role("term").get_by_text(field, exact=True)).to_be_visible()
    expect(page.get_by_role("heading", name="DELETE /v1/videos/{video_id}")).to_be_visible()
