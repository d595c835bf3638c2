"""Checks and times every kernel and an epoch on this machine's GPU, within eight minutes.

It needs torch, triton, numba, PyG and pytest, and no installation or data. Without a GPU it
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
_TESTS = [
    f"tests/kernels/test_{name}.py"
    for name in ("aggregate", "step", "dense", "edge_softmax", "cross_entropy", "candidates")
]
_TESTS += ["tests/graphadv/test_adversary.py", "tests/graphadv/test_training.py"]


def _measure(section: str, out: Path) -> None:
    from bench.speed import epochs, kernels
    from bench.speed.graphs import DEVICE as device
    from bench.speed.measure import hardware

    rows: Any = {
        "aggregate": lambda: kernels.aggregation(device, ("arxiv",), (40, 256)),
        "kernels": lambda: kernels.others(device),
        "epoch": lambda: epochs.arxiv_epoch(device),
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

    # Compiling takes most of the tests' time, so the files run side by side. The timings run alone.
    halfway = time.monotonic() + 30 * options.minutes
    for name, process in [(name, start("pytest", "-q", "-k", "triton", name)) for name in _TESTS]:
        finish(name, process, halfway)
    for section in ("aggregate", "epoch", "kernels", "all-pairs", "epoch-pyg"):
        finish(section, start("bench.device_check", "--section", section, "--out", str(out)), end)
    print(out.read_text())
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
