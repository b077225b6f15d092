"""
Classify a photograph of any size, with the preprocessing in the file
=====================================================================

An image model is right only on pixels that were resized, cropped and normalised as in its training.
If each program that loads the file has to repeat those steps, one of them will get them wrong. This
tutorial puts them into the file, which then takes a uint8 photograph of any size. It downloads
ResNet-50 (103 MB, Apache 2.0 licence) from Hugging Face the first time that it runs.
"""

# %%
# The model and a photograph
# --------------------------
# The photograph is the public-domain portrait of Grace Hopper that comes with matplotlib. The
# model's own image processor, which uses Pillow, gives the probabilities that the file must match.

import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
import transformers
from matplotlib import cbook
from PIL import Image

import opferry

NAME = "microsoft/resnet-50"
transformers.logging.disable_progress_bar()
try:
    network = transformers.AutoModelForImageClassification.from_pretrained(NAME).eval()
    processor = transformers.ConvNextImageProcessorPil.from_pretrained(NAME)
except OSError as error:
    raise OSError(f"Cannot download {NAME}. Is huggingface.co reachable?") from error

portrait = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
photos = {
    "portrait": np.array(portrait),
    "wide crop": np.array(portrait.crop((0, 250, 512, 600))),
    "thumbnail": np.array(portrait.resize((128, 150))),
}


@torch.no_grad()
def with_processor(photo):
    pixels = processor(photo, return_tensors="pt")["pixel_values"]
    return pixels, network(pixels).logits[0].softmax(0).numpy()


# %%
# Write the preprocessing in PyTorch
# ----------------------------------
# The processor scales the shorter side to 256 pixels, takes the central 224 x 224, and normalises
# each colour. Pillow's bicubic filter averages when it shrinks an image, which PyTorch does with
# ``antialias=True``. The arithmetic on the height and the width is ordinary Python, and becomes
# part of the file.


class Classifier(torch.nn.Module):
    def __init__(self, network, mean, std):
        super().__init__()
        self.network = network
        self.register_buffer("mean", 255 * torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(3, 1, 1))

    def preprocess(self, photo):
        height, width, _ = photo.shape
        size = max(256, 256 * height // width), max(256, 256 * width // height)
        x = photo.permute(2, 0, 1)[None].float()
        x = F.interpolate(x, size, mode="bicubic", antialias=True).clamp(0, 255)
        top, left = (size[0] - 224) // 2, (size[1] - 224) // 2
        x = x[..., top : top + 224, left : left + 224]
        return (x - self.mean) / self.std

    def forward(self, photo):
        return self.network(self.preprocess(photo)).logits[0].softmax(0)


model = Classifier(network, processor.image_mean, processor.image_std).eval()
program = opferry.export(
    model,
    (torch.from_numpy(photos["portrait"]),),
    dynamic_shapes=({0: "height", 1: "width"},),
    output_names=["probabilities"],
)

# %%
# Run it on photographs of three sizes
# ------------------------------------
# The file needs only ONNX Runtime and an array of bytes. It must give the probabilities of the
# PyTorch module, and the label of the processor. Pillow rounds each resized pixel to a whole
# number, so the two sets of pixels should be less than half a level of 255 apart on average.

session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
results = {}
for name, photo in photos.items():
    (got,) = session.run(None, {"photo": photo})
    pixels, expected = with_processor(photo)
    tensor = torch.from_numpy(photo)
    levels = ((model.preprocess(tensor) - pixels) * model.std).abs().mean()
    np.testing.assert_allclose(got, model(tensor).detach(), atol=1e-4)
    assert levels < 0.5 and got.argmax() == expected.argmax()
    results[name] = got, expected
    label = network.config.id2label[got.argmax()].partition(",")[0]
    print(f"{name}: {label}, with pixels {levels:.2f} levels from the processor's")

layout = {"figsize": (7, 4.9), "width_ratios": (1, 2), "layout": "constrained"}
figure, rows = plt.subplots(3, 2, **layout)
for (left, right), (name, (got, expected)) in zip(rows, results.items(), strict=True):
    left.imshow(photos[name])
    left.set_title("{} x {} pixels".format(*photos[name].shape), fontsize=9)
    left.set_axis_off()
    best = np.argsort(expected)[-3:]
    labels = [network.config.id2label[index].partition(",")[0] for index in best]
    right.barh(labels, expected[best], color="0.8", label="transformers")
    right.plot(got[best], labels, "o", label="the ONNX file")
    right.set_xlim(0, 1.03)
rows[0, 1].legend(loc="lower right")
rows[-1, 1].set_xlabel("probability")
figure.suptitle("One file for photographs of any size")
plt.show()

# %%
# The file agrees with transformers whether the photograph is tall, wide, or smaller than the
# network's input. Pillow's rounding moves a probability by a few hundredths where the network is
# unsure. The network itself mistakes the uniform in the crop and in the thumbnail.
#
# Next steps
# ----------
# - :doc:`/control_flow` explains how the export treats dynamic sizes.
# - :ref:`sphx_glr_auto_export_plot_quantised_embeddings.py` makes a file smaller and faster.
# - :ref:`sphx_glr_auto_export_plot_detector.py` exports a model that finds boxes.
