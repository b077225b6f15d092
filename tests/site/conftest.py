"""The built site, served on this machine, and a tab of headless Chromium."""

import functools
import http.server
import shutil
import threading
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

SITE = Path(__file__).parents[2] / "_build" / "html"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@pytest.fixture(scope="session")
def address():
    handler = functools.partial(QuietHandler, directory=SITE)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


# Playwright runs an event loop, which must have ended before a notebook is run.
@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "Install Chromium: these tests look for it on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def page(browser, address):
    """A tab that fails its test on a console error, a missing file or a foreign request."""
    tab, faults = browser.new_page(base_url=address, viewport={"width": 1366, "height": 768}), []

    def refuse(route):
        faults.append(route.request.url)
        route.abort()

    tab.route(lambda url: not url.startswith(address), refuse)
    tab.on("console", lambda message: message.type == "error" and faults.append(message.text))
    tab.on("pageerror", lambda error: faults.append(error))
    tab.on("response", lambda response: response.status >= 400 and faults.append(response.url))
    yield tab
    tab.close()
    assert faults == []
