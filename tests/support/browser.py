"""The system's Chromium, driven by Playwright."""

import contextlib

from playwright.sync_api import sync_playwright

from tests.support.servers import find_program

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextlib.contextmanager
def open_page(**options):
    """Yield a page in a new headless browser. `options` are those of Playwright's `new_page`."""
    chromium = find_program("chromium", "chromium-browser", "google-chrome", package="chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*QUIET, "--disable-gpu"])
        with contextlib.closing(browser):
            yield browser.new_page(**options)
