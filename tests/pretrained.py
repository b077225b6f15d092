"""Three pretrained models from Hugging Face, with inputs and dynamic sizes."""

import torch
import transformers
from onnxscript import opset18 as op

aten = torch.ops.aten
TEXT = ["An operator that will not export.", "A wrong number with no warning is the worst fault."]


class Outputs(torch.nn.Module):
    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask, **self.options)[0]


def _image(name):
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    pixels = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    return model.eval(), (pixels,), ({0: "batch"},)


def _text(name, kind, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokens = tokenizer(TEXT, padding=True, return_tensors="pt")
    model = Outputs(kind.from_pretrained(name), **options).eval()
    sizes = {0: "batch", 1: "length"}
    return model, (tokens["input_ids"], tokens["attention_mask"]), (sizes, sizes)


LOADERS = {
    "microsoft/resnet-50": _image,
    "sentence-transformers/all-MiniLM-L6-v2": lambda name: _text(name, transformers.AutoModel),
    "distilbert/distilgpt2": lambda name: _text(
        name, transformers.AutoModelForCausalLM, use_cache=False
    ),
}


def load(name):
    """``(model, args, dynamic_shapes)``"""
    return LOADERS[name](name)


def _shifted_pool(x, kernel, stride=(), padding=(), *rest):
    return op.MaxPool(x, kernel_shape=kernel, strides=stride, pads=[0, 0, 2, 2])[0]


def _sigmoid_gelu(x, approximate="none"):
    return op.Mul(x, op.Sigmoid(op.Mul(x, 1.702)))


# For each model, a plausible but wrong translation, and the operator that it spoils.
PLANTED = {
    "microsoft/resnet-50": ({aten.max_pool2d.default: _shifted_pool}, "max_pool2d"),
    "sentence-transformers/all-MiniLM-L6-v2": ({aten.gelu.default: _sigmoid_gelu}, "gelu"),
    "distilbert/distilgpt2": ({aten.tanh.default: lambda x: op.Erf(x)}, "tanh"),
}
