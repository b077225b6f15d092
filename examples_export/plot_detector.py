"""
Export a detector with its post-processing
==========================================

A detector is often exported without its last steps, the score threshold and the non-maximum
suppression, which then have to be written again in the application. This tutorial keeps them in
the ONNX file. An image of any size goes in, and a varying number of boxes comes out.
"""

# %%
# The detector
# ------------
# It finds bright squares. So that it needs no training, its two filters are written down: each
# compares the inside of a box with the ring around it, for one size of box.

import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import torch
from torch.nn import functional

import opferry
from opferry import gallery


def square_filter(side):
    inside = functional.pad(torch.ones(side, side), [2] * 4)
    ring = 1 - inside
    return functional.pad(inside / inside.sum() - ring / ring.sum(), [(13 - side) // 2] * 4)


def overlap(box, others):
    """Intersection over union, of boxes given as left, top, right and bottom."""
    low, high = torch.maximum(box[:2], others[:, :2]), torch.minimum(box[2:], others[:, 2:])
    shared = (high - low).clamp(min=0).prod(1)
    areas = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1)
    return shared / (areas - shared)


class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("sides", torch.tensor([7.0, 13.0]))
        self.register_buffer("filters", torch.stack([square_filter(7), square_filter(13)])[:, None])

    def forward(self, image):
        maps = functional.conv2d(image[None], self.filters, padding=8)
        size, y, x = (maps > 0.6).nonzero(as_tuple=True)
        scores = maps[size, y, x]
        centres, reach = torch.stack([x, y], 1), self.sides[size, None] / 2
        boxes = torch.cat([centres - reach, centres + reach], 1)
        if len(boxes) == 0:
            return boxes, scores

        kept, waiting = [], scores.argsort(descending=True)
        while len(waiting) > 0:
            best, rest = waiting[:1], waiting[1:]
            kept.append(best)
            waiting = rest[overlap(boxes[best][0], boxes[rest]) < 0.1]
        kept = torch.cat(kept)
        return boxes[kept], scores[kept]


def picture(height, width, squares):
    image = np.random.default_rng(0).normal(0, 0.1, (height, width)).astype(np.float32)
    for left, top, side in squares:
        image[top : top + side, left : left + side] += 1
    return image


model = Detector().eval()
example = (torch.from_numpy(picture(32, 40, [(5, 6, 7), (20, 12, 13)])),)
options = {
    "input_names": ["image"],
    "output_names": ["boxes", "scores"],
    "dynamic_shapes": ({0: "height", 1: "width"},),
}

# %%
# How many boxes pass the threshold depends on the image, and so does the number of turns of the
# ``while`` loop. The stock exporter stops at the first line that asks about either.

with gallery.expect_error("data-dependent expression"):
    torch.onnx.export(model, example, verbose=False, **options)

# %%
# Export it as it is
# ------------------
# opferry writes the ``if`` as an ``If`` node, and the loop as a ``Loop`` node. The example has
# squares in it, so we give the check an empty picture too, which takes the early ``return``.

empty = picture(20, 24, [])
program = opferry.export(model, example, examples=[(torch.from_numpy(empty),)], **options)
session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

# %%
# Run it on other images
# ----------------------
# We know where we drew the squares, so we can check the boxes without PyTorch. A pixel's centre
# has whole coordinates, which puts the edges of a box half a pixel outside.

squares = [(4, 30, 7), (16, 6, 13), (38, 28, 13), (50, 8, 7), (70, 20, 7), (76, 36, 7)]
image = picture(48, 90, squares)
boxes, scores = session.run(None, {"image": image})
drawn = np.array([(left, top, left + side, top + side) for left, top, side in squares]) - 0.5
np.testing.assert_array_equal(boxes[boxes[:, 0].argsort()], drawn)
np.testing.assert_allclose(scores, model(torch.from_numpy(image))[1], atol=1e-5)

nothing, _ = session.run(None, {"image": empty})
print(f"Six squares: {boxes.shape}. No squares: {nothing.shape}.")
assert nothing.shape == (0, 4)

_, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
axes.imshow(image, cmap="gray")
for (left, top, right, bottom), score in zip(boxes, scores, strict=True):
    axes.add_patch(
        plt.Rectangle((left, top), right - left, bottom - top, fill=False, ec="C1", lw=2)
    )
    axes.text(left, top - 1, f"{score:.2f}", color="C1", weight="bold")
axes.set(title="Boxes and scores from ONNX Runtime", xlabel="x", ylabel="y")
plt.show()

# %%
# Each square has exactly one box, though many positions around it passed the threshold.
#
# With torchvision
# ----------------
# If you have torchvision, ``torchvision.ops.nms`` becomes ONNX's ``NonMaxSuppression`` node, which
# does the work of the whole loop. Its detectors take a list of images, so export one inside a
# module whose ``forward`` returns ``self.detector([image])[0]``.
#
# Next steps
# ----------
# - :doc:`/models` shows which detectors of torchvision and transformers export.
# - :ref:`sphx_glr_auto_export_plot_control_flow.py` explains ``If`` and ``Loop``.
