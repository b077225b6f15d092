"""The built site in headless Chromium. Screenshots go to _build/screenshots."""

import functools
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import onnxruntime
import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.site

BUILD = Path(__file__).parents[2] / "_build"
SITE = BUILD / "html"
PAGES = sorted(
    path.relative_to(SITE).as_posix()
    for path in SITE.rglob("*.html")
    if "_static" not in path.parts
)
VIEWS = {
    "desktop": {"viewport": {"width": 1280, "height": 768}, "color_scheme": "light"},
    "phone": {"viewport": {"width": 375, "height": 740}, "color_scheme": "dark"},
}
TABLES_THAT_SCROLL = """[...document.querySelectorAll(".pst-scrollable-table-container")]
    .filter(box => box.scrollWidth > box.clientWidth + 1).map(box => box.innerText.slice(0, 60))"""
CODE_THAT_SCROLLS = """[...document.querySelectorAll("article pre")]
    .filter(box => box.scrollWidth > box.clientWidth + 1).map(box => box.innerText.slice(0, 60))"""
NARROW_FIGURES = """[...document.querySelectorAll(".sphx-glr-single-img, .sphx-glr-multi-img")]
    .filter(img => img.width < 0.9 * img.closest("section").clientWidth).map(img => img.src)"""
CODE_WITHOUT_BUTTON = """[...document.querySelectorAll(":not(.sphx-glr-script-out) > .highlight")]
    .filter(box => !box.querySelector(".copybtn")).map(box => box.innerText)"""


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
    assert page.evaluate(TABLES_THAT_SCROLL) == []
    assert view == "phone" or page.evaluate(CODE_THAT_SCROLLS) == []
    assert page.evaluate(NARROW_FIGURES) == []
    assert page.evaluate(CODE_WITHOUT_BUTTON) == []
    assert "git+" not in page.inner_text("body")
    printed = "".join(page.locator(".sphx-glr-script-out").all_text_contents())
    assert str(BUILD.parent) not in printed and "site-packages" not in printed


def test_a_printed_table_keeps_its_columns_on_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 740})
    page.goto("auto_export/plot_variance.html")
    expect(page.locator(".sphx-glr-script-out pre").first).to_have_css("white-space", "pre")
    page.goto("auto_export/plot_first_export.html")
    expect(page.locator(".sphx-glr-script-out pre").first).to_have_css("white-space", "pre-wrap")


def test_the_landing_page_fits_its_routes_on_one_screen(page):
    page.goto("index.html")
    expect(page.locator(".sd-card")).to_have_count(3)
    for card in page.locator(".sd-card").all():
        expect(card).to_be_in_viewport(ratio=1)
    assert "export PyTorch models to ONNX" in page.title()
    expect(page.locator(".sd-card", has_text="fallback=True")).to_contain_text("and PyTorch")


def test_the_gallery_starts_with_the_first_steps_and_holds_every_tutorial(page):
    page.goto("tutorials.html")
    expect(page.locator("article h2").first).to_contain_text("First steps")
    links = page.eval_on_selector_all(".sphx-glr-thumbcontainer a", "all => all.map(a => a.href)")
    names = [Path(urlsplit(link).path).stem for link in links]
    assert names[0] == "plot_first_export"
    assert sorted(names) == sorted(path.stem for path in BUILD.parent.glob("examples_*/plot_*.py"))


def test_only_a_tutorial_that_was_not_run_is_marked_on_its_card(page):
    page.goto("tutorials.html")
    links = page.locator(".sphx-glr-thumbcontainer:has(.not-run) a").all()
    marked = [Path(link.get_attribute("href")).stem for link in links]
    has_run = "sphx-glr-script-out" in html_of(SITE / "auto_export/plot_torch_scatter.html")
    assert marked == ([] if has_run else ["plot_torch_scatter"])


def copied_from(page, block):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    block.locator(".copybtn").click()
    return page.evaluate("navigator.clipboard.readText()")


def pip(*arguments):
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("number", range(3))
def test_a_copied_install_command_is_one_that_pip_can_carry_out(page, number):
    page.goto("install.html")
    expect(page.locator(".install")).to_have_count(3)
    program, *arguments = shlex.split(copied_from(page, page.locator(".install").nth(number)))
    said = pip(*arguments, "--dry-run", "--no-index", "--no-build-isolation")
    assert program == "pip" and "Would install opferry" in said and "not provide" not in said


def test_the_wheel_holds_a_library_that_loads(tmp_path):
    (wheel,) = SITE.glob("downloads/*.whl")
    pip("install", "--no-deps", "--no-index", "--target", tmp_path, wheel)
    (library,) = tmp_path.glob("opferry/**/*opferry_ops.*")
    onnxruntime.SessionOptions().register_custom_ops_library(str(library))


@pytest.mark.parametrize("name", ["plot_cpp_kernel", "plot_deploy_without_python"])
def test_cpp_is_highlighted_and_copied_whole(page, name):
    page.goto(f"auto_ort/{name}.html")
    block = page.locator(".highlight", has_text="#include").first
    expect(block.locator(".cp").first).to_contain_text("#")
    source = (BUILD.parent / "examples_ort" / f"{name}.py").read_text("utf-8")
    (cpp,) = (part for part in source.split('"""') if "#include" in part)
    assert cpp in copied_from(page, block)


def test_the_benchmarks_have_a_plot(page):
    page.goto("benchmarks.html")
    expect(page.locator("img.plot-directive").first).to_be_visible()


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


def test_the_api_links_to_the_tutorials_and_back(page):
    page.goto("generated/opferry.custom_op.html")
    page.click(".sphx-glr-thumbnails a[href*='plot_numpy_function']")
    page.locator(".highlight a[href*='opferry.export']").first.click()
    expect(page.locator("article h1")).to_contain_text("opferry.export")
