"""A reader who arrives with an error or an operator's name finds the answer."""

from urllib.parse import quote

import error_causes
import error_index
import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.site

FOUND = ".error-results h3"
ROWS = "table.look-up tbody tr:visible"
PASTED = """Traceback (most recent call last):
  File "serve.py", line 3, in <module>
onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented: [ONNXRuntimeError] : 9 :
NOT_IMPLEMENTED : Could not find an implementation for Conv(11) node with name '/stem/Conv_17'"""
# In other words, or with other names and numbers, than the index has; and a word of the title.
QUESTIONS = {
    "Exporting the operator 'aten::fft_rfft' to ONNX opset version 17 is not supported.": "Fourier",
    "Exporting the operator 'aten::unflatten' to ONNX opset version 14 is not supported": "no ONNX",
    "Could not guard on data-dependent expression Eq(u7, 1) (unhinted: Eq(u7, 1)).": "branches",
    "Got invalid dimensions for input: pixel_values for the following indices index: 0": "size",
    "Fatal error: com.acme:Warp(-1) is not a registered function/op": "custom node",
    "fft_rfft": "Fourier",
    "torch.inverse": "Linear algebra",
    "wrong numbers": "wrong numbers",
    "slow": "slow",
    "float64": "data type",
}
OPERATORS = {
    "torch.linalg.inv": "linalg.inv",
    "aten::linalg_inv": "linalg.inv",
    "aten.linalg_inv_ex.default": "linalg.inv_ex",
    "inverse": "linalg.inv",
    "torch.nn.LayerNorm": "nn.functional.layer_norm",
    "F.grid_sample(x, grid)": "nn.functional.grid_sample",
    "x.index_add_": "index_add",
    "Exporting the operator 'aten::fft_rfft' to ONNX opset version 17": "fft.rfft",
    "searchsorted": "searchsorted",
}


def entries_for(page, text):
    page.fill(".row-filter", text)
    return [title.replace("’", "'") for title in page.locator(FOUND).all_text_contents()]


@pytest.mark.parametrize("of_extension", [False, True])
def test_every_whole_traceback_finds_its_entry(page, of_extension):
    page.goto("errors.html")
    missed = {}
    for message in error_index.CURRENT:
        if ("torch-scatter" in error_index.ENTRY_OF[message]) != of_extension:
            continue
        # One failure may give several messages, such as a general one and one with its operator.
        found = entries_for(page, error_causes.output_with(message))
        title = error_index.ENTRY_OF[message]
        # An error that only wraps another ranks after the entries for its cause.
        if title not in (found if title.startswith("Step ") else found[:4]):
            missed[message] = found
    assert missed == {}


def test_every_message_alone_finds_its_entry_first(page):
    page.goto("errors.html")
    first = {message: entries_for(page, message)[:1] for message in error_index.ENTRY_OF}
    assert first == {message: [title] for message, title in error_index.ENTRY_OF.items()}


def test_other_words_and_names_find_the_entry(page):
    page.goto("errors.html")
    first = {text: "".join(entries_for(page, text)[:1]) for text in QUESTIONS}
    assert {text: title for text, title in first.items() if QUESTIONS[text] not in title} == {}


@pytest.mark.parametrize("text", ["ZeroDivisionError: division by zero", "<img src=x>", "???"])
def test_no_match_is_said_and_points_to_diagnose(page, text):
    page.goto("errors.html")
    expect(page.locator(".no-match")).to_be_hidden()
    assert entries_for(page, text) == []
    expect(page.locator(".no-match a[href*='diagnose']").first).to_be_visible()


def test_the_search_survives_the_back_button(page):
    page.goto("errors.html")
    found = entries_for(page, PASTED)
    page.click(".error-results a[href*='plot_float64_kernels']")
    page.wait_for_url("**/plot_float64_kernels.html*")
    page.go_back()
    expect(page.locator(".row-filter")).to_have_value(PASTED)
    expect(page.locator(FOUND)).to_have_text(found)


@pytest.mark.parametrize(("text", "title"), [(PASTED, "data type"), ("fft_rfft", "Fourier")])
def test_the_search_of_the_site_finds_an_entry(page, text, title):
    page.goto(f"search.html?q={quote(text)}")
    expect(page.locator(FOUND).first).to_contain_text(title)


def test_an_operator_is_found_by_the_names_that_people_type(page):
    page.goto("coverage.html")
    for typed, name in OPERATORS.items():
        page.fill(".row-filter", typed)
        shown = page.locator(f"{ROWS} > :first-child").all_text_contents()
        assert name in map(str.strip, shown) and len(shown) < 6, typed
        expect(page.locator(".no-match")).to_be_hidden()


def test_an_operator_outside_the_table_is_said_to_be(page):
    page.goto("coverage.html?find=torch.frobnicate")
    expect(page.locator(ROWS)).to_have_count(0)
    expect(page.locator(".no-match")).to_be_visible()


def test_a_model_can_be_looked_up(page):
    page.goto("models.html?find=ResNet")
    names = page.locator(ROWS).all_text_contents()
    assert names and all("resnet" in name.lower() for name in names)
