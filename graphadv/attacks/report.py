"""What `evaluate` returns."""

import json
import os
from dataclasses import dataclass, field
from typing import Any

from graphadv.registry import BY_EDITS
from graphadv.storage.files import replacing
from graphadv.tasks.metrics import LOWER_IS_BETTER

Row = dict[str, Any]
SEEN = {
    "train": "were trained on",
    "valid": "chose the best epoch",
    "unlabelled": "were in the training graph without their labels",
    "unseen": "were not seen in training",
}


def shown(attack: str, budget: float) -> str:
    return format(budget, "g" if attack in BY_EDITS else ".1%")


@dataclass(frozen=True)
class Robustness:
    """`rows` has a dict for each graph: "attack", "budget", "flips", the metric's value, "interval" and "classes".

    `references` has the same for the "constant" answer and for the model with "no edges".
    """

    metric: str
    rows: list[Row]
    references: list[Row] = field(default_factory=list)
    seen: dict[str, int] | None = None  # how many of the scored rows played each part of `SEEN`, if that is known
    settings: dict[str, Any] = field(default_factory=dict)  # what was scored, and how
    graphs: dict[tuple[str, float], Any] = field(default_factory=dict, repr=False, compare=False)

    def row(self, attack: str = "clean", budget: float | None = None) -> Row:
        """An attack's row: at `budget`, or else at the last one that was run."""
        rows = self.references + self.rows
        if not (found := [row for row in rows if row["attack"] == attack and budget in (None, row["budget"])]):
            names = ", ".join(dict.fromkeys(row["attack"] for row in self.rows))
            raise ValueError(f"there is no row for attack {attack!r} with budget {budget}; the report has {names}")
        return found[-1]

    def score(self, attack: str = "clean", budget: float | None = None) -> float:
        return self.row(attack, budget)[self.metric]

    def worst(self, budget: float | None = None) -> Row:
        """The row with the worst score, among all or among those with at most this share of the edges."""
        rows = self.rows if budget is None else [row for row in self._on_edges if row["budget"] <= max(budget, 0)]
        return (max if self.metric in LOWER_IS_BETTER else min)(rows, key=lambda row: row[self.metric])

    def graph(self, attack: str, budget: float | None = None) -> Any:
        """The attacked graph of a row, as a PyG `Data`."""
        if (key := (attack, self.row(attack, budget)["budget"])) not in self.graphs:
            raise ValueError(f"the graph of {attack!r} was not kept; evaluate keeps its attacks' with keep_graphs=True")
        return self.graphs[key]

    @property
    def _on_edges(self) -> list[Row]:
        return [row for row in self.rows if row["attack"] not in BY_EDITS]

    def _worst_cases(self) -> dict[float, Row]:
        return {budget: self.worst(budget) for budget in sorted({row["budget"] for row in self._on_edges[1:]})}

    def __str__(self) -> str:
        worst = [row | {"attack": f"worst: {row['attack']}", "budget": at} for at, row in self._worst_cases().items()]
        width = max(len(row["attack"]) for row in [{"attack": "attack"}, *self.rows, *worst, *self.references])
        column = max(8, len(self.metric))
        lines = [f"{'attack':<{width}}  budget     flips  {self.metric:>{column}}  95% interval"]
        for rows in filter(None, (self.rows, worst, self.references)):
            for row in rows:
                interval = "{:.3f} to {:.3f}".format(*row["interval"]) if row["interval"] else ""
                start = f"{row['attack']:<{width}}  {shown(row['attack'], row['budget']):>6}  {row['flips']:8,}"
                lines.append(f"{start}  {row[self.metric]:{column}.3f}  {interval}".rstrip())
            lines.append("")
        scored = f"{self.settings['scored']:,} scored {self.settings['level']}s"
        if self.seen is None:
            return "\n".join([*lines, f"It is not known whether the {scored} were seen in training."])
        parts = ", ".join(f"{count:,} {SEEN[part]}" for part, count in self.seen.items() if count)
        return "\n".join([*lines, f"Of the {scored}, {parts}."])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON, with null for a score that is not defined. The graphs are left out."""
        content = {name: getattr(self, name) for name in ("metric", "settings", "seen", "rows", "references")}
        content["worst"] = [{"up_to": budget} | row for budget, row in self._worst_cases().items()]
        strict = json.loads(json.dumps(content, default=str), parse_constant=lambda _: None)
        with replacing(path) as partial:
            partial.write_text(json.dumps(strict, indent=2) + "\n")

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of the metric against the budget, also saved if `path` is given."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import PercentFormatter

        figure = Figure(figsize=(6, 4), layout="constrained")
        axes = figure.subplots()
        clean, *attacked = self.rows
        for index, attack in enumerate(dict.fromkeys(row["attack"] for row in attacked)):
            points = sorted((r["budget"], r[self.metric]) for r in attacked if r["attack"] == attack)
            own = axes.twiny() if attack in BY_EDITS else axes
            own.set(xlabel="edited features of each node")
            line = zip((0, clean[self.metric]), *points, strict=True)
            own.plot(*line, marker="o", color=f"C{index}", label=attack.replace("$", r"\$"))
        end = max(row["budget"] for row in self._on_edges) or 1
        for row, style in zip(self.references, ("dotted", "dashed"), strict=False):
            axes.hlines(row[self.metric], 0, end, "grey", style, label=row["attack"])  # type: ignore[arg-type]
        axes.set(xlabel="flipped edges", ylabel=self.metric)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(handles=[handle for each in figure.axes for handle in each.get_legend_handles_labels()[0]])
        if path is not None:
            with replacing(path if os.path.splitext(path)[1] else f"{path}.png") as partial:
                figure.savefig(partial, dpi=150)
        return figure
