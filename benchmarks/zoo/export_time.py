"""How long an export with its check takes, beside the stock export of the same model.

Start it with benchmarks/zoo/python. With no argument, it rewrites docs/benchmark_export_time.csv.
"""

import logging
import multiprocessing
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from run import ROOT, catalogue, warm_up

sys.path.insert(0, str(ROOT / "benchmarks"))

from judging import EXPORTERS
from timing import write_table


def raft():
    from torchvision.models.optical_flow import raft_small

    def pair(*shape):
        return torch.rand(shape), torch.rand(shape)

    calls = pair(1, 3, 128, 160), pair(1, 3, 128, 160)  # Stock takes only fixed sizes.
    return catalogue.Case(raft_small(), *calls, lambda net, *x: net(*x, num_flow_updates=2)[-1])


def funnel():
    from architectures.from_transformers import encoder
    from transformers import FunnelConfig, FunnelModel

    sizes = {"d_model": 16, "n_head": 2, "d_head": 8, "d_inner": 24, "num_decoder_layers": 1}
    return encoder(FunnelModel(FunnelConfig(vocab_size=99, block_sizes=[1, 1], **sizes)))


# By its function: each model's title, and whether the stock exporter takes it.
MODELS = {
    "llama_with_cache": ("Llama with a cache", True),
    "unet_conditional": ("diffusers UNet", True),
    "raft": ("RAFT", True),
    "faster_r_cnn": ("Faster R-CNN", False),
    "mask_r_cnn": ("Mask R-CNN", False),
    "funnel": ("Funnel", False),
    "swin_unetr": ("SwinUNETR", False),
}


def seconds(entry, mode):
    case = entry.build()
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        names = [f"input{number}" for number in range(len(case.example))]
        EXPORTERS[mode](case, str(Path(folder, "model.onnx")), names)
        return time.perf_counter() - start


def seconds_apart(entry, mode):
    """In a process of its own, so that no export profits from what another has cached."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    process = context.Process(target=lambda: results.put(seconds(entry, mode)))
    process.start()
    process.join()
    assert process.exitcode == 0, f"The export with {mode} failed."
    return results.get()


def measure(name, entry):
    title, has_peer = MODELS[name]
    if not has_peer:
        return title, f"{seconds_apart(entry, 'opferry'):.1f}", "", "", ""
    ours, stock = seconds_apart(entry, "opferry"), seconds_apart(entry, "stock")
    return title, f"{ours:.1f}", f"{stock:.1f}", f"{stock / ours:.2f}", "0.67"


def main():
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    extra = {f.__name__: catalogue.Entry("", "", False, f) for f in (raft, funnel, warm_up)}
    entries = catalogue.load() | extra
    for mode in ("opferry", "stock"):  # What the first export imports does not count.
        seconds(entries["warm_up"], mode)
    rows = [("Model", "Ours, s", "Stock, s", "Speed", "Target")]
    for name in sys.argv[1:] or MODELS:
        rows.append(measure(name, entries[name]))
        print(*rows[-1], flush=True)
    if not sys.argv[1:]:
        write_table("export_time", rows)


if __name__ == "__main__":
    main()
