"""
Export a model that computes forces with torch.autograd.grad
============================================================

A machine-learned potential predicts an energy, and gets the force on each atom by differentiating
that energy inside ``forward``. A physics-informed network does the same to get its residual. This
tutorial exports such a model unchanged, and checks its forces against finite differences in NumPy.
"""

# %%
# The model
# ---------
# A small network maps the length of each bond to an energy. The forces are the negative gradient of
# the total energy with respect to the positions.

import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import torch

import opferry
from opferry import gallery


class Potential(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.output = torch.nn.Linear(1, 16), torch.nn.Linear(16, 1)

    def forward(self, positions, bonds):
        positions = positions.detach().requires_grad_()
        lengths = (positions[bonds[0]] - positions[bonds[1]]).norm(dim=1, keepdim=True)
        energy = self.output(self.hidden(lengths).tanh()).sum()
        (gradient,) = torch.autograd.grad(energy, positions)
        return energy, -gradient


def molecule(atoms):
    """Random positions, and a bond between every two atoms."""
    positions = np.random.default_rng(atoms).normal(size=(atoms, 3)).astype(np.float32)
    return positions, np.array(np.triu_indices(atoms, 1))


torch.manual_seed(0)
model = Potential().eval()
example = tuple(map(torch.from_numpy, molecule(4)))

# %%
# What the stock exporter does
# ----------------------------
# It records the operators that the model calls, but not the values that they save for the backward
# pass. Those values turn up in the recording as tensors without data.

with gallery.expect_error("fake tensor"):
    torch.onnx.export(model, example, verbose=False)

# %%
# Export it with opferry
# ----------------------
# :func:`opferry.export` notices the call of ``torch.autograd.grad``, and records the backward pass
# as well. The file holds ordinary nodes, so ONNX Runtime needs no training build to run it. The
# numbers of atoms and of bonds both stay dynamic.

program = opferry.export(model, example, dynamic_shapes=({0: "atoms"}, {1: "bonds"}))
session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

positions, bonds = molecule(12)
energy, forces = session.run(None, {"positions": positions, "bonds": bonds})
print(f"energy {energy:.4f}, forces of shape {forces.shape}")

# %%
# Compare with finite differences
# -------------------------------
# The reference uses no autograd. It computes the energy in NumPy, in float64, and moves each
# coordinate a small step forwards and backwards.

weights = {name: value.double().numpy() for name, value in model.state_dict().items()}


def numpy_energy(points):
    lengths = np.linalg.norm(points[bonds[0]] - points[bonds[1]], axis=1, keepdims=True)
    hidden = np.tanh(lengths @ weights["hidden.weight"].T + weights["hidden.bias"])
    return (hidden @ weights["output.weight"].T + weights["output.bias"]).sum()


STEP = 1e-5
moves = STEP * np.eye(positions.size).reshape(-1, *positions.shape)
expected = [(numpy_energy(positions - d) - numpy_energy(positions + d)) / (2 * STEP) for d in moves]
np.testing.assert_allclose(forces.ravel(), expected, atol=1e-5)

gallery.compare(
    expected,
    {"ONNX Runtime": forces},
    title="The forces on 12 atoms",
    xlabel="coordinate (three for each atom)",
    ylabel="force",
    reference="Finite differences",
)
plt.show()

# %%
# The forces agree to float32 rounding, for a molecule three times the size of the example.
#
# Next steps
# ----------
# - :doc:`/gradients_complex_state` lists the other ways to differentiate that export, such as
#   second derivatives and ``torch.func``, and their limits.
# - :ref:`sphx_glr_auto_export_plot_spectral_layer.py` exports a model with complex weights.
