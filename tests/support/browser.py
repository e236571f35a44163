"""Fixtures that open a page in Chromium. A test module imports both."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

MARKUP = "</script><!-- <script> <b id=x>bold</b> <!-- data --> {{ 1 }} ${1} &amp; \\u003c \" ' \u2028 猫🐨"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def show(browser):
    """Opens a page, and afterwards checks that it threw nothing and asked for nothing but files."""
    faults = []
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.set_default_timeout(20_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))

        def show(path):
            page.goto(path.as_uri())
            return page

        yield show
    assert not faults
