"""The paper's two tables, poisoning, and attacks on the model itself."""

import statistics
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

import graphadv
from bench import datasets
from bench.accuracy.contenders import CONTENDERS, Options, graph, stock_model, trained, tuned
from bench.accuracy.runs import Job, Runs, mean, paired_lead, spread
from bench.speed.measure import Row
from graphadv.attacks.report import Robustness

METHODS = list(CONTENDERS)
CITATIONS = ["cora", "citeseer", "pubmed"]
ATTACKED = ("none", "PRBCD 10%", "PRBCD 25%", "GRBCD 25%", "lure 25%", "search 25%")
FOLDS = 8  # of the test set, which is eight tenths of the nodes
RIVALS = ("GCN", "noise control", "MLP")
RATES, META, NETTACK = (0.01, 0.02, 0.04), (0.05, 0.1, 0.15, 0.2, 0.25), (1.0, 2.0, 3.0, 4.0, 5.0)
ROWS = [
    "clean",
    *(f"{a} {r}" for a, rs in {"random": RATES, "dice": RATES, "meta": META, "nettack": NETTACK}.items() for r in rs),
]

# Tables 1 and 2 of Zou, He, Hu and Qin, in thousandths, in the order of ROWS.
PRINTED = {
    "cora": {
        "Jaccard": "820 814 806 792 807 803 777 815 811 810 808 810 814 814 812 808 807",
        "SVD": "747 727 708 642 726 695 644 740 717 720 707 708 738 727 699 691 687",
        "GCN": "795 792 791 792 796 791 782 790 793 791 780 776 796 792 793 794 791",
        "Ours": "847 845 847 846 846 844 842 847 842 840 838 831 849 849 849 844 844",
    },
    "pubmed": {
        "Jaccard": "770 767 763 758 767 764 756 702 663 629 606 585 769 768 766 764 763",
        "SVD": "784 780 778 771 781 776 771 710 668 635 612 588 783 782 779 777 777",
        "GCN": "841 840 838 834 838 836 831 815 801 780 771 756 840 839 839 839 838",
        "Ours": "848 847 846 846 847 844 841 838 831 822 821 817 847 848 847 847 847",
    },
}
attacked = cache(datasets.attacked)


def evasion(method: str, options: Options, name: str, seed: int) -> dict[str, float]:
    """Trains on the clean graph, and scores attacked ones. Pubmed's Nettack files have their own split."""
    data, source, scores = graph(name), name.removesuffix("-nettack"), {}
    model = trained(method, options, data, seed).model
    if name != "pubmed-nettack":
        graphs = {f"meta {level}": attacked(source, "meta", level) for level in META}
        for row in graphadv.evaluate(model, data, ["random", "dice"], RATES, graphs=graphs, seed=seed).rows:
            blind = row["attack"] in ("random", "dice")
            scores[f"{row['attack']} {row['budget']}" if blind else row["attack"]] = row["accuracy"]
    if name != "pubmed":
        targets = datasets.nettack_targets(source)
        with torch.no_grad():
            for level in NETTACK:
                right = (model(data.x, attacked(source, "nettack", level)).argmax(1) == data.y).double()
                scores[f"nettack {level}"] = float(right[data.test_mask].mean())
                scores[f"nettack {level}, targets"] = float(right[targets].mean())
    return scores


def poisoned(method: str, options: Options, name: str, level: float, seed: int) -> dict[str, float]:
    data = graph(name).clone()
    data.edge_index = attacked(name, "meta", level)
    return trained(method, options, data, seed).metrics


def on_hidden_part(method: str, options: Options, name: str, seed: int) -> Callable[..., Robustness]:
    """Trains without a tenth of the nodes, and gives `evaluate` on those. The seeds take the parts in turn."""
    data = graph(name)
    test = data.test_mask.nonzero()[:, 0]
    parts = test[torch.randperm(len(test), generator=torch.Generator().manual_seed(0))].tensor_split(FOLDS)
    split = {"train": data.train_mask, "valid": data.val_mask, "test": parts[seed % FOLDS]}
    model = trained(method, options, data, seed, split=split, inductive=True).model
    return partial(graphadv.evaluate, model, data, split=split, local_budget=True, progress=False)


def adaptive(method: str, options: Options, name: str, seed: int) -> dict[str, float]:
    search = {"epochs": 40, "block_size": 60_000 if name == "pubmed" else 30_000}
    attack = partial(on_hidden_part(method, options, name, seed), attack_options=search, seed=seed)
    rows = attack(["prbcd"], [0.1, 0.25]).rows + attack(["grbcd", "lure", "search"], [0.25]).rows[1:]
    return dict(zip(ATTACKED, (row["accuracy"] for row in rows), strict=True))


def _paper_table(runs: Runs, name: str) -> list[Row]:
    best, splits = tuned(runs, [name], METHODS), [name, "pubmed-nettack"][: 1 + (name == "pubmed")]
    found = runs.grid(lambda split, m, seed: (evasion, m, best[name, m], split, seed), splits, METHODS, 5)
    rows = []
    for at, case in enumerate([*ROWS, *(f"nettack {level}, targets" for level in NETTACK)]):
        split = splits[-1] if case.startswith("nettack") else name
        printed = " ".join(f".{figures.split()[at]}" for figures in PRINTED[name].values()) if at < len(ROWS) else ""
        means = {m: mean(found[split, m], case) for m in METHODS}
        rows.append(
            {"attack": case, f"paper: {', '.join(PRINTED[name])}": printed}
            | means
            | {"defaults": spread(found[split, "defaults"], case)}
        )
    return rows


def cora_table(runs: Runs) -> list[Row]:
    return _paper_table(runs, "cora")


def pubmed_table(runs: Runs) -> list[Row]:
    return _paper_table(runs, "pubmed")


def poisoning(runs: Runs) -> list[Row]:
    best = tuned(runs, CITATIONS, METHODS)
    cases = [(name, level) for name in CITATIONS for level in ((0.25,) if name == "pubmed" else (0.05, 0.25))]
    found = runs.grid(lambda case, m, seed: (poisoned, m, best[case[0], m], *case, seed), cases, METHODS, 3)
    return [{"Metattack": f"{c[0]} {c[1]:.0%}"} | {m: spread(found[c, m], "test") for m in METHODS} for c in cases]


def _adaptive_runs(runs: Runs) -> Any:
    best = tuned(runs, CITATIONS, METHODS)

    def job(name: str, method: str, seed: int) -> Job:
        return adaptive, method, best[name, method], name, seed

    return runs.grid(job, ["cora", "citeseer"], METHODS, FOLDS) | runs.grid(job, ["pubmed"], METHODS, 3)


def prbcd(runs: Runs) -> list[Row]:
    found = _adaptive_runs(runs)
    return [
        {"graph": name, "attack": case} | {m: mean(found[name, m], case) for m in METHODS}
        for name in CITATIONS
        for case in ATTACKED
    ]


def leads(runs: Runs) -> list[Row]:
    found = _adaptive_runs(runs)
    return [
        {"graph": name, "defaults over": rival}
        | {case: paired_lead(found[name, "defaults"], found[name, rival], case) for case in ATTACKED}
        for name in CITATIONS
        for rival in RIVALS
    ]


def own_model(model: str, adversarial: bool, name: str, seed: int) -> dict[str, float]:
    options = {"model": stock_model(model, graph(name), seed)} | ({} if adversarial else {"lam": 0})
    report = on_hidden_part("defaults", options, name, seed)(["lure", "search"], [0.25], seed=seed)
    return {"clean": report.score(), "worst": report.worst()["accuracy"]}


def own_models(runs: Runs) -> list[Row]:
    cases, sides = list(product(CITATIONS[:2], ("gcn", "sage", "gat"))), {"plain": False, "adversarial": True}
    found = runs.grid(lambda case, side, seed: (own_model, case[1], sides[side], case[0], seed), cases, sides, 4)
    return [
        {"graph": case[0], "model": case[1]}
        | {f"{score}, {side}": mean(found[case, side], score) for score in ("clean", "worst") for side in sides}
        | {"gain": paired_lead(found[case, "adversarial"], found[case, "plain"], "worst")}
        for case in cases
    ]


def plot(runs: Runs, path: Path) -> None:
    from matplotlib.figure import Figure

    found, figure = _adaptive_runs(runs), Figure(figsize=(10, 3.3), layout="constrained")
    for axes, name in zip(figure.subplots(1, 3), CITATIONS, strict=True):
        for method in ("defaults", "noise control", "GNNGuard", "GCN", "MLP"):
            means = [statistics.mean(r[case] for r in found[name, method]) for case in ATTACKED[:3]]
            axes.plot([0, 10, 25], means, marker="o", label=method, linewidth=3 if method == "defaults" else 1.2)
        axes.set(title=name, xlabel="PRBCD flips, % of the test nodes' edges")
    figure.axes[0].set_ylabel("test accuracy")
    figure.axes[0].legend(fontsize=8)
    figure.savefig(path, dpi=120)
