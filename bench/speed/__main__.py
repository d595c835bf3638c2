"""Prints ratios against the peers, with their spread, and draws the README's chart."""

import argparse
import json
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench.speed import chart, epochs, extensions, interfaces, kernels, messages, swap
from bench.speed.graphs import DEVICE, real_data
from bench.speed.measure import Row, fair_allocator, hardware, in_new_process, markdown

SECTIONS: dict[str, Callable[[str], list[Row]]] = {
    "aggregate": kernels.aggregation,
    "widths": kernels.odd_widths,
    "avx2": kernels.with_avx2,
    "extensions": extensions.aggregation,
    "kernels": kernels.others,
    "messages": messages.table,
    "epoch": epochs.arxiv_epoch,
    "epoch-stock": partial(in_new_process, epochs.arxiv_epoch),
    # With the stock allocator: if glibc keeps PyG's tensors for each edge, the run outgrows 24 GiB.
    "epoch-pyg": partial(in_new_process, epochs.arxiv_epoch, names=("PyG", "PyG compiled")),
    "sampled": extensions.sampled_epoch,
    "molecules": epochs.molecule_epochs,
    "candidates": epochs.candidate_cost,
    "memory": epochs.epoch_memory,
    "runs": epochs.whole_runs,
    "first-call": epochs.first_calls,
    "accelerate": swap.accelerated,
    "interfaces": interfaces.table,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.speed", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--device", default=DEVICE)
    parser.add_argument("--out", type=Path, default=Path("build/speed"), help="folder for speed.json and speed.png")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()!r}")
    warnings.filterwarnings("ignore", "Sparse")
    fair_allocator()
    options.out.mkdir(parents=True, exist_ok=True)
    file = options.out / "speed.json"
    setting = {"hardware": hardware(options.device), "graphs": "real" if real_data() else "generated"}
    found = json.loads(file.read_text()) if file.exists() else {}
    found = found if setting.items() <= found.items() else dict(setting)
    print(f"{setting['hardware']}; {setting['graphs']} graphs")
    for name in options.sections or SECTIONS:
        found[name] = rows = SECTIONS[name](options.device)
        print(f"\n## {name}\n\n{markdown(rows)}", flush=True)
        if name == "aggregate":
            print(f"\n{markdown(kernels.summary(rows))}", flush=True)
        file.write_text(json.dumps(found, indent=1, default=str))
    if "epoch" in found:
        chart.draw(found.get("epoch-pyg", []) + found["epoch"], setting["hardware"], options.out / "speed.png")


if __name__ == "__main__":
    main()
