"""What branches cost an export: layers that each branch on a value, beside the same without."""

import csv
import warnings
from pathlib import Path

import torch

import opferry
from opferry.gallery import time_calls

TABLE = Path(__file__).parents[1] / "docs" / "benchmark_branching.csv"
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


def ratio(depth):
    example, other = torch.randn(4, WIDTH), torch.randn(7, WIDTH)
    exports = {}
    for layer in (Plain, Branching):
        model = torch.nn.Sequential(*(layer() for _ in range(depth))).eval()
        exports[layer] = lambda model=model: opferry.export(
            model, example, dynamic_shapes=({0: "n"},)
        )
        torch.testing.assert_close(exports[layer]()(other)[0], model(other), rtol=1e-4, atol=1e-4)
    seconds = time_calls(exports, seconds=0)
    return seconds[Branching] / seconds[Plain]


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    rows = [["Layers", "Export time with branches, divided by the time without"]]
    rows += [[depth, f"{ratio(depth):.2f}"] for depth in (6, 24)]
    with TABLE.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
    print(TABLE.read_text())


if __name__ == "__main__":
    main()
