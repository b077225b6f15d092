import matplotlib
import matplotlib.pyplot as plt
import onnx
import pytest

from opferry import Report, gallery
from opferry.comparing.report import Step

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_compare_plots_the_error_of_each_result():
    gallery.compare([1, 2], {"ours": [1.5, 2], "theirs": [1, -1]}, title="Title")
    errors = plt.gcf().axes[1]
    assert [list(line.get_ydata()) for line in errors.lines] == [[0.5, 0], [0, 3]]
    assert not errors.texts


def test_compare_does_not_call_a_nan_equal():
    gallery.compare([1.0], {"ours": [float("nan")]}, title="Title")
    assert not plt.gcf().axes[1].texts


def test_plot_errors_names_the_worst_layers_and_shows_an_overflow():
    errors = {"a": 0.1, "b": 0.0, "c": float("inf"), "d": 0.3}
    gallery.plot_errors(Report(steps=[Step("", "", 0.5, x, name) for name, x in errors.items()]))
    _, *marks = plt.gca().lines
    assert [(mark.get_label(), *mark.get_xdata()) for mark in marks] == [
        ("c", 2),
        ("d", 3),
        ("a", 0),
    ]
    assert 0.5 < marks[0].get_ydata()[0] < 1
    with pytest.raises(ValueError, match="no steps"):
        gallery.plot_errors(Report())


def test_a_graph_shows_names_as_text_and_what_its_branches_read():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18, "mine": 1]>
        g (bool c, float "$\\\\frac{$") => (float y) {
            a = mine.Thing("$\\\\frac{$")
            y = If(c) <then_branch = t () => (float p) { p = Abs(a) },
                       else_branch = e () => (float q) { q = Neg(a) }>
        }""")
    gallery.draw_graphs({"label": model})
    plt.gcf().canvas.draw()
    (axes,) = plt.gcf().axes
    assert {text.get_text() for text in axes.texts} == {"c", "$\\frac{$", "mine::Thing", "If", "y"}
    assert len(axes.patches) == 5 + 4


def test_expect_error_prints_the_line_and_insists_on_it(capsys):
    with gallery.expect_error("second"):
        raise RuntimeError("outer") from ValueError("first\nsecond line\nthird")
    assert capsys.readouterr().out == "ValueError: second line\n"
    with pytest.raises(AssertionError, match="none"), gallery.expect_error("second"):
        pass
    with pytest.raises(AssertionError), gallery.expect_error("second"):
        raise ValueError("another")


def test_timed_calls_take_turns():
    order = []
    times = gallery.time_calls({name: lambda name=name: order.append(name) for name in "ab"}, 0)
    assert list(times) == ["a", "b"]
    assert "".join(order).count("ab") == 3
