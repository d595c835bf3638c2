"""Against the optional peers of `bench/peers/extensions.py`.

GRAPHADV_PEERS lists the folders of their environments, as PATH does. Without it, only our times are given.
"""

import json
import os
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench.peers import extensions
from bench.speed.epochs import epochs_of, started
from bench.speed.graphs import graph, tiny
from bench.speed.kernels import with_gradients
from bench.speed.measure import FAIR_ALLOCATOR, Row, interleaved, seconds
from graphadv_kernels import Graph, aggregate


def peers(function: str, **arguments: Any) -> dict[str, float]:
    """Each peer's seconds, on the CPU, with our threads and the fair allocator."""
    found: dict[str, float] = {}
    environment = os.environ | FAIR_ALLOCATOR | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with tempfile.NamedTemporaryFile() as file:
        torch.save(arguments, file.name)
        for folder in filter(None, os.environ.get("GRAPHADV_PEERS", "").split(os.pathsep)):
            command = [str(Path(folder, "bin", "python")), "-I", extensions.__file__, function, file.name]
            found |= json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
    return found


def sampled_epoch(device: str) -> list[Row]:
    """A 3 × 256 GraphSAGE on arxiv. Our epochs end with exact validation, and the peer's with none."""
    data, times = graph("arxiv"), {}
    shape = {"hidden": 7 if tiny() else 256, "layers": 3, "batch_size": 8 if tiny() else 1024, "fanout": 10}
    cases: dict[str, Any] = {"plain": {"lam": 0}, "fp32, plain": {"lam": 0, "precision": "full"}, "adversarial": {}}
    for name, settings in cases.items():
        run = started(data, model="sage", **shape, **settings, device=device)
        run.gradients(next(run.loader.steps(torch.Generator())), run.settings.lam)  # these two compile
        run.loader.outputs(run.model, run.loader.labelled["valid"], final=False)
        times[f"ours, {name}"] = seconds(epochs_of(run))
    tensors = {name: data[name] for name in ("x", "edge_index", "y", "train_mask")}
    theirs = peers("sampled_epoch", graph=tensors, **shape)
    against = min(theirs.values(), default=0)
    rows = [{"epoch": name, "s": spent, "PyG over it": against / spent or None} for name, spent in times.items()]
    return rows + [{"epoch": name, "s": spent} for name, spent in theirs.items()]


def aggregation(device: str) -> list[Row]:
    """`aggregate` with both gradients on arxiv, in fp32 on the CPU."""
    data, rows = graph("arxiv"), []
    ours, weight = partial(aggregate, Graph(data.edge_index, data.num_nodes)), torch.rand(data.num_edges)
    for width in (7,) if tiny() else (47, 256):
        x, upstream = (torch.randn(data.num_nodes, width) for _ in range(2))
        job = partial(with_gradients, ours, upstream, x.requires_grad_(), weight.requires_grad_())
        spent = statistics.median(interleaved({"ours": job})["ours"])
        norms = [float(found.detach().double().norm()) for found in job()]
        theirs = peers("aggregation", edge_index=data.edge_index, x=x, weight=weight, upstream=upstream, norms=norms)
        rows.append(
            {"width": width, "ms": 1e3 * spent} | {f"{name} over ours": t / spent for name, t in theirs.items()}
        )
    return rows
