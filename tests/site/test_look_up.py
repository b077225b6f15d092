"""A reader who arrives with an error or an operator's name finds the answer."""

import collections
import csv
from pathlib import Path
from urllib.parse import quote

import error_causes
import error_index
import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.site

DOCS = Path(__file__).parents[2] / "docs"
VAGUE = {error_index.WRAPPER, error_index.GENERAL}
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
    "No ONNX function found for <OpOverload(op='aten.nextafter', overload='default')>. Failure "
    "message: No decompositions registered for the real-valued input": "no ONNX",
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
    "nn.LSTM": "nn.LSTM",
    "torch.nn.GRU": "nn.GRU",
    "nms": "torchvision.ops.nms",
    "torchvision::nms": "torchvision.ops.nms",
    "torch_scatter::scatter_max": "torch_scatter.scatter_max",
}
MODELS = {
    "Mask R-CNN": "Mask R-CNN",
    "maskrcnn": "Mask R-CNN",
    "KV cache": "Llama",
    "whisper-tiny": "Whisper",
    "openai/whisper-tiny": "Whisper",
    "resnet50": "ResNet",
}
SCATTER_ERRORS = [
    "Exporting the operator 'torch_scatter::scatter_max' to ONNX opset version 17 is not supported",
    "No ONNX function found for <OpOverload(op='torch_scatter.segment_sum_csr'",
    "Fatal error: torch_scatter::scatter_min(-1) is not a registered function/op",
]
ROWS_THAT_MISS_THEMSELVES = """() => {
    const find = operatorFinder(document);
    return [...document.querySelectorAll("table.look-up tbody tr")]
        .filter(row => !find(row.cells[0].textContent.trim()).exact.includes(row))
        .map(row => row.cells[0].textContent);
}"""


def entries_for(page, text):
    page.fill(".row-filter", text)
    return [title.replace("’", "'") for title in page.locator(FOUND).all_text_contents()]


@pytest.mark.parametrize("of_extension", [False, True])
def test_every_whole_traceback_finds_its_most_specific_entry_first(page, of_extension):
    page.goto("errors.html")
    # One failure may give several messages, such as a general one and one with its operator.
    messages_of = collections.defaultdict(list)
    for message in error_index.CURRENT:
        if ("torch-scatter" in error_index.ENTRY_OF[message]) == of_extension:
            messages_of[error_causes.cause_of(message)].append(message)
    missed = {}
    for messages in messages_of.values():
        titles = {error_index.ENTRY_OF[message] for message in messages}
        found = entries_for(page, error_causes.output_with(messages[0]))
        if not titles <= set(found) or found[0] not in titles - VAGUE:
            missed[messages[0]] = found
    assert missed == {}, str(missed)


def test_every_error_of_a_stock_exporter_in_the_zoo_finds_a_specific_entry(page):
    page.goto("errors.html")
    with open(DOCS / "models_failures.csv", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["Exporter"] != "opferry"]
    errors = {row["Reason"].strip("`") for row in rows if not row["Verdict"].startswith("wrong")}
    errors.discard("")  # An export that never ends has no message.
    missed = [error for error in errors if set(entries_for(page, error)[:1]) <= VAGUE]
    assert errors and not missed, "\n".join(missed)


@pytest.mark.parametrize("text", SCATTER_ERRORS)
def test_an_error_about_torch_scatter_finds_its_entry_first(page, text):
    page.goto("errors.html")
    assert "torch-scatter" in entries_for(page, text)[0]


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


@pytest.mark.parametrize("name", ["torch.frobnicate", "torch.fft.fftfreq", "linalg.sum"])
def test_an_operator_outside_the_table_is_said_to_be(page, name):
    page.goto(f"coverage.html?find={name}")
    expect(page.locator(ROWS)).to_have_count(0)
    expect(page.locator(".no-match")).to_be_visible()


def test_every_operator_finds_its_own_row(page):
    page.goto("coverage.html")
    assert page.evaluate(ROWS_THAT_MISS_THEMSELVES) == []


@pytest.mark.parametrize("width", [390, 1280])
@pytest.mark.parametrize("name", ["errors", "coverage", "models"])
def test_the_box_is_on_the_first_screen(page, name, width):
    page.set_viewport_size({"width": width, "height": 500})
    page.goto(f"{name}.html")
    expect(page.locator(".row-filter")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("address_of", ["models.html?find={}", "search.html?q={}"])
@pytest.mark.parametrize(("text", "name"), MODELS.items())
def test_a_model_can_be_looked_up(page, address_of, text, name):
    page.goto(address_of.format(quote(text)))
    assert any(name in row for row in page.locator(ROWS).all_text_contents())
    assert page.locator(ROWS).count() < 5


def test_a_model_outside_the_table_is_said_to_be(page):
    page.goto("models.html?find=frobnet")
    expect(page.locator(ROWS)).to_have_count(0)
    expect(page.locator(".no-match")).to_be_visible()


def test_every_model_says_what_was_run_and_links_to_its_code(page):
    page.goto("models.html")
    cells = page.locator(f"{ROWS} > :nth-child(4)").all_text_contents()
    assert cells and all(cell.strip().endswith(".") for cell in cells)
    expect(page.locator(f"{ROWS} > :first-child a")).to_have_count(len(cells))
    page.get_by_role("link", name="Mask R-CNN").click()
    expect(page.locator("section:has(> :target) pre")).to_contain_text("detection.MaskRCNN(")


@pytest.mark.parametrize(
    ("text", "answer"),
    [("export", "opferry.export"), ("F.grid_sample", "nn.functional.grid_sample")],
)
def test_the_search_of_the_site_puts_a_name_first(page, text, answer):
    page.goto(f"search.html?q={text}")
    expect(page.locator(".answers").first).to_contain_text(answer)
    expect(page.locator(".answers").first).to_be_in_viewport()
