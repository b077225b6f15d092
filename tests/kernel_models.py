"""Small models and a way to run one, for the tests of the evaluator and of the session."""

import onnx.parser


def parse(text, opset=20):
    imports = f'"": {opset}, "my": 1, "local": 1, "opferry": 1'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")


def function(text):
    return f'<domain: "local", opset_import: ["": 20, "my": 1, "local": 1]> {text}'


def abs_model():
    return parse("g (float[N] x) => (float[N] y) { [the_abs] y = Abs(x) }")


def custom_model(dtype="float", shape="[]"):
    return parse(f"g ({dtype}{shape} x) => ({dtype}{shape} y) {{ [mine] y = my.Op(x) }}")
