import json

from tests.helpers import run_python


def test_the_comparison_runs_and_its_peers_compute_the_same(tmp_path):
    sections = ["aggregate", "kernels", "epoch", "epoch-pyg", "candidates", "runs", "accelerate", "interfaces"]
    sections += ["widths", "extensions", "sampled", "molecules"]
    run_python("from bench.speed.__main__ import main; main()", *sections, "--out", tmp_path, GRAPHADV_BENCH_TINY="1")
    assert all(json.loads((tmp_path / "speed.json").read_text())[name] for name in sections)
    assert (tmp_path / "speed.png").exists()
