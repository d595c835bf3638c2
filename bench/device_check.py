"""Checks and times every kernel and an epoch on this machine's GPU, within eight minutes.

It needs the dependencies, pytest and pytest-xdist, and no installation or data. Without a GPU it
rehearses the same steps on the CPU. The file is rewritten after each step.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
# The manual's snippets choose the GPU by themselves.
_TESTS = "(triton and not compiles) or test_on_a_gpu or (test_docs and snippets)"


def _training(device: str) -> list[dict[str, Any]]:
    """The default call, sampled epochs and batches of graphs on generated data, with the time of the last epoch."""
    from torch_geometric.data import Data

    import graphadv
    from graphadv.data.synthetic import planted_graph

    rows, data = [], planted_graph(nodes=2000 if device == "cpu" else 50_000)
    small = (planted_graph(20, 3, 8, 2, seed=seed) for seed in range(500))
    graphs = [Data(g.x + at % 5, g.edge_index, y=g.y[:1] * 0 + at % 5) for at, g in enumerate(small)]
    runs: dict[str, tuple[Any, dict[str, Any]]] = {
        "default": (data, {}),
        "sampled": (data, {"model": "sage", "batch_size": 1024, "epochs": 3}),
        "graphs": (graphs, {"epochs": 20}),
    }
    for name, (given, settings) in runs.items():
        ends: list[float] = []
        settings |= {"callback": lambda _, ends=ends: ends.append(time.perf_counter()), "progress": False}
        score = graphadv.train_fast(given, device=device, **settings).metrics["test"]
        if not score > 0.4:
            raise AssertionError(f"the {name} run scores {score}, where chance is 0.2")
        rows.append({"run": name, "test": score, "epoch seconds": ends[-1] - ends[-2]})
    return rows


def _measure(section: str, out: Path) -> None:
    from bench.speed import epochs, kernels
    from bench.speed.graphs import DEVICE as device
    from bench.speed.measure import hardware

    rows: Any = {
        "aggregate": lambda: kernels.aggregation(device, ("arxiv",), (40, 256)),
        "kernels": lambda: kernels.others(device),
        "epoch": lambda: epochs.arxiv_epoch(device),
        "training": lambda: _training(device),
        "epoch-pyg": lambda: epochs.arxiv_epoch(device, ("PyG",)),
        "all-pairs": lambda: [epochs.all_pairs_epoch(device)],
    }[section]()
    out.write_text(json.dumps(json.loads(out.read_text()) | {"hardware": hardware(device), section: rows}, indent=1))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.device_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/device.json"))
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--section", help=argparse.SUPPRESS)
    options = parser.parse_args()
    out = options.out.resolve()
    if options.section:
        _measure(options.section, out)
        return 0

    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text("{}")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")])}
    end, failed = time.monotonic() + 60 * options.minutes - 5, False

    def start(*arguments: str) -> subprocess.Popen[bytes]:
        return subprocess.Popen([sys.executable, "-m", *arguments], cwd=ROOT, env=environment)

    def finish(name: str, process: subprocess.Popen[bytes], deadline: float) -> None:
        nonlocal failed
        try:
            outcome = "passed" if process.wait(max(deadline - time.monotonic(), 0)) == 0 else "failed"
        except subprocess.TimeoutExpired:
            process.kill()
            outcome = "out of time"
        failed |= outcome != "passed"
        found = json.loads(out.read_text())
        out.write_text(json.dumps(found | {"steps": found.get("steps", {}) | {name: outcome}}, indent=1))

    # Compiling takes most of the tests' time, so they run side by side. The timings run alone.
    halfway = time.monotonic() + 30 * options.minutes
    finish("tests", start("pytest", "-q", "-n", "auto", "--dist", "worksteal", "-k", _TESTS), halfway)
    for section in ("training", "aggregate", "epoch", "kernels", "all-pairs", "epoch-pyg"):
        finish(section, start("bench.device_check", "--section", section, "--out", str(out)), end)
    print(out.read_text())
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
