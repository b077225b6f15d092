"""The built site in headless Chromium. Screenshots go to _build/screenshots."""

import functools
import http.server
import shutil
import threading
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import error_index
import pytest
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.site

BUILD = Path(__file__).parents[2] / "_build"
SITE = BUILD / "html"
PAGES = sorted(
    path.relative_to(SITE).as_posix()
    for path in SITE.rglob("*.html")
    if "_static" not in path.parts
)
VIEWS = {
    "desktop": {"viewport": {"width": 1366, "height": 768}, "color_scheme": "light"},
    "phone": {"viewport": {"width": 375, "height": 740}, "color_scheme": "dark"},
}
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def address():
    handler = functools.partial(QuietHandler, directory=SITE)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "Install Chromium: these tests look for it on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def page(browser, address):
    """A tab that fails its test on a console error, a missing file or a foreign request."""
    tab, faults = browser.new_page(base_url=address, **VIEWS["desktop"]), []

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


@functools.cache
def html_of(path):
    return path.read_text("utf-8")


def is_broken(link):
    parts = urlsplit(link)
    target = SITE / unquote(parts.path).lstrip("/")
    return not target.is_file() or (
        parts.fragment and f'id="{unquote(parts.fragment)}"' not in html_of(target)
    )


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_whole(name, view, page, address):
    page.set_viewport_size(VIEWS[view]["viewport"])
    page.emulate_media(color_scheme=VIEWS[view]["color_scheme"])
    page.goto(name)
    page.screenshot(path=BUILD / "screenshots" / view / f"{name.replace('/', '-')}.png")
    links = page.eval_on_selector_all("a[href]", "all => all.map(a => a.href)")
    assert [link for link in set(links) if link.startswith(address) and is_broken(link)] == []
    assert page.evaluate("[...document.images].filter(i => !i.naturalWidth).map(i => i.src)") == []
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_landing_page_fits_its_routes_on_one_screen(page):
    page.goto("index.html")
    expect(page.locator(".sd-card")).to_have_count(3)
    for card in page.locator(".sd-card").all():
        expect(card).to_be_in_viewport(ratio=1)


def test_every_thumbnail_is_a_figure_of_its_own():
    tutorials = list(BUILD.parent.glob("examples_*/plot_*.py"))
    thumbnails = {(SITE / f"_images/sphx_glr_{each.stem}_thumb.png") for each in tutorials}
    assert len({path.read_bytes() for path in thumbnails}) == len(tutorials) > 0
    without_figure = [
        each.stem
        for each in tutorials
        if not (SITE / f"_images/sphx_glr_{each.stem}_001.png").exists()
    ]
    assert without_figure in ([], ["plot_torch_scatter"])


def test_search_finds_every_message(page):
    for message in error_index.ALL:
        page.goto(f"search.html?q={quote(message.replace(' ... ', ' '))}")
        expect(page.locator("main ul.search a[href^='errors.html']").first).to_be_visible()


PASTED = """Traceback (most recent call last):
  File "serve.py", line 3, in <module>
onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented: [ONNXRuntimeError] : 9 :
NOT_IMPLEMENTED : Could not find an implementation for Conv(11) node with name '/stem/Conv_17'"""


def test_a_pasted_traceback_leads_to_its_tutorial(page):
    page.goto("errors.html")
    page.fill(".row-filter", PASTED.replace("\n", " "))
    expect(page.locator("table.messages tbody tr:visible")).to_have_count(1)

    page.goto(f"search.html?q={quote(PASTED)}")
    page.click("table.messages a")
    assert "plot_float64_kernels" in page.url


def test_an_operator_can_be_looked_up(page):
    page.goto("coverage.html")
    page.fill(".row-filter", "searchsorted")
    expect(page.locator("table.look-up tbody tr:visible")).to_have_count(1)


def test_the_api_links_to_the_tutorials_and_back(page):
    page.goto("generated/opferry.custom_op.html")
    page.click(".sphx-glr-thumbnails a[href*='plot_numpy_function']")
    page.locator(".highlight a[href*='opferry.export']").first.click()
    expect(page.locator("article h1")).to_contain_text("opferry.export")
