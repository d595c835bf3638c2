"""The README's chart."""

from pathlib import Path

from bench.speed.measure import Row


def draw(rows: list[Row], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    seconds = {row["epoch"].replace("ours", "graphadv"): row["ms"] / 1e3 for row in rows}
    names = sorted(seconds, key=seconds.__getitem__, reverse=True)
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    colours = ["#0b6e4f" if name.startswith("graphadv") else "#a8adb3" for name in names]
    labels = [name.replace("CSR", "hand-written CSR") for name in names]
    axes.bar_label(axes.barh(labels, [seconds[name] for name in names], color=colours), fmt="%.3g s", padding=3)
    axes.set_title("One adversarial epoch on ogbn-arxiv (3 × 256 GCN, K = 3)", loc="left", fontsize=10)
    axes.set_xlabel(f"seconds; {machine}", fontsize=8)
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
