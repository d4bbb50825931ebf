"""A real browser."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright


@contextmanager
def playground(url):
    """The page in Chromium. It must load nothing from elsewhere, and no script may fail."""
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
        fetched, failures = [], []
        page.on("request", lambda sent: fetched.append(sent.url))
        page.on("pageerror", lambda error: failures.append(error))
        expect.set_options(timeout=60_000)
        page.goto(url)
        yield page
        browser.close()
    assert failures == [one for one in fetched if not one.startswith(url)] == []
