"""The plot of the benchmarks page: each native workload against its strongest peer."""

import csv

import matplotlib.pyplot as plt

with open("../benchmark_native_speed.csv", encoding="utf-8") as file:
    rows = [row for row in csv.DictReader(file) if row["Target"] and row["Peer"] != "one thread"]

strongest = {}
for row in rows:
    rival = (float(row["Speed"]), row["Peer"])
    strongest[row["Work"]] = min(rival, strongest.get(row["Work"], rival))
ratios = [ratio for ratio, _ in strongest.values()]

figure, axes = plt.subplots(figsize=(8, 1.2 + 0.26 * len(ratios)), layout="constrained")
bars = axes.barh(list(strongest), [ratio - 1 for ratio in ratios], left=1, log=True)
labels = [f"{ratio:.1f}, against {peer}" for ratio, peer in strongest.values()]
for bar, label, ratio in zip(bars, labels, ratios, strict=True):
    axes.text(1.06 * max(ratio, 1), bar.get_center()[1], label, va="center", fontsize=9)
axes.axvline(1, color="0.3")
axes.set(xlim=(0.8 * min(1, *ratios), 12 * max(ratios)), ylim=(len(ratios) - 0.4, -0.6))
axes.xaxis.set_major_formatter("{x:g}")
axes.set_xlabel("the peer's time divided by opferry's (above 1, opferry is faster)")
figure.suptitle("Native kernels against the strongest peer, on one thread")
