"""How much of the inner objective the adversary reaches when it works in bf16."""

from dataclasses import replace
from typing import Any

import torch

from bench.accuracy.contenders import graph
from bench.accuracy.runs import Runs
from bench.speed.measure import Row
from graphadv.adversary.inner import maximise, perturbed
from graphadv.settings import Settings
from graphadv.tasks.multiclass import Multiclass
from graphadv.train import prepare
from graphadv_kernels import Adjacency


def reached(data: Any, epochs: int, **model: Any) -> dict[str, float]:
    """Both perturbations start from the same noise, and are scored in fp32 on one trained model.

    "gain" leaves out what the sharpened target costs on the clean graph already.
    """
    run = prepare(data, None, Settings(**model, lam=0, epochs=epochs, progress=False, precision="full", device="cpu"))
    for epoch in range(epochs):
        run.epoch(epoch)
    trained, found = run.model.eval().requires_grad_(False), {}
    given = next(run.loader.steps(torch.Generator())).graph
    assert given.coalesced is not None
    adjacency = Adjacency(given.adjacency.graph, given.adjacency.weight)  # keeps no sums
    for eps in (0.5, 0.01):
        whole = replace(given, adjacency=adjacency, coalesced=given.coalesced._replace(eps=eps))
        for temperature in (0.5, 1.0):
            settings = replace(run.settings, temperature=temperature, steps=3, lam=1.0)
            exact = trained.predict(whole)
            score, values = Multiclass.distance(exact.output, settings, "cpu"), []
            for half in (False, True):
                with torch.autocast("cpu", torch.bfloat16, half):
                    x = whole.x.bfloat16() if half and isinstance(whole.x, torch.Tensor) else whole.x
                    clean = trained.predict(replace(whole, x=x))
                    parts = maximise(
                        trained, clean.view, Multiclass.distance(clean.output, settings, "cpu"), settings, 1
                    )
                values.append(float(score(trained.run(perturbed(whole.view(), parts)))))
            base = float(score(exact.output))
            found[f"{eps} {temperature} objective"] = values[1] / values[0]
            found[f"{eps} {temperature} gain"] = (values[1] - base) / (values[0] - base)
    return found


def precision_of(name: str, model: dict[str, Any]) -> dict[str, float]:
    return reached(graph(name), 20 if name == "arxiv" else 50, **model)


def table(runs: Runs) -> list[Row]:
    cases = {
        "arxiv, 3 × 128 GCN": ("arxiv", {"model": "gcn", "hidden": 128, "layers": 3}),
        "pubmed, GCN": ("pubmed", {"model": "gcn"}),
        "pubmed, default": ("pubmed", {}),
    }
    rows = []
    for label, found in zip(cases, runs((precision_of, *case) for case in cases.values()), strict=True):
        for temperature, target in ((0.5, "sharpened"), (1.0, "as in the paper")):
            cells = {
                f"ε = {eps}": "{:.1%} ({:.1%})".format(
                    *(found[f"{eps} {temperature} {part}"] for part in ("objective", "gain"))
                )
                for eps in (0.5, 0.01)
            }
            rows.append({"case": label, "target": target} | cells)
    return rows
