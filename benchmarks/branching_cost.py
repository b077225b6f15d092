"""What branches cost an export: layers that each branch on a value, beside the same without."""

import warnings

import torch
from timing import write_table

import opferry
from opferry.gallery import time_calls

WIDTH = 16


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = torch.nn.LayerNorm(WIDTH), torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        y = self.linear(self.norm(x))
        return x + y.relu()


class Branching(Plain):
    def forward(self, x):
        y = self.linear(self.norm(x))
        if y.mean() > 0:
            return x + y.relu()
        return x - y


def speed(depth):
    example, other = torch.randn(4, WIDTH), torch.randn(7, WIDTH)
    exports = {}
    for layer in (Plain, Branching):
        model = torch.nn.Sequential(*(layer() for _ in range(depth))).eval()
        exports[layer] = lambda model=model: opferry.export(
            model, example, dynamic_shapes=({0: "n"},)
        )
        torch.testing.assert_close(exports[layer]()(other)[0], model(other), rtol=1e-4, atol=1e-4)
    seconds = time_calls(exports, seconds=0)
    return seconds[Plain] / seconds[Branching]


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    rows = [[depth, f"{speed(depth):.2f}", target] for depth, target in ((6, ""), (24, 0.33))]
    write_table("branching", [["Layers", "Speed", "Target"], *rows])


if __name__ == "__main__":
    main()
