"""What `evaluate` returns."""

import os
from dataclasses import dataclass
from typing import Any

from graphadv.storage.files import replacing


@dataclass(frozen=True)
class Robustness:
    """`rows` has a dict for each graph: "attack", "budget", "flips" and the metric's value."""

    metric: str
    rows: list[dict[str, Any]]

    def score(self, attack: str = "clean", budget: float | None = None) -> float:
        """The metric under an attack: at `budget`, or else at the last one that was run."""
        found = [row for row in self.rows if row["attack"] == attack and budget in (None, row["budget"])]
        if not found:
            raise ValueError(f"there is no row for attack {attack!r} with budget {budget}")
        return found[-1][self.metric]

    def __str__(self) -> str:
        width = max(len("attack"), *(len(row["attack"]) for row in self.rows))
        lines = [f"{'attack':<{width}}  budget     flips  {self.metric:>8}"]
        for row in self.rows:
            lines.append(f"{row['attack']:<{width}}  {row['budget']:6.1%}  {row['flips']:8,}  {row[self.metric]:8.3f}")
        return "\n".join(lines)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of the metric against the budget, also saved if `path` is given."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import PercentFormatter

        figure = Figure(figsize=(6, 4), layout="constrained")
        axes = figure.subplots()
        clean, *attacked = self.rows
        for attack in dict.fromkeys(row["attack"] for row in attacked):
            points = sorted((r["budget"], r[self.metric]) for r in attacked if r["attack"] == attack)
            axes.plot(*zip((0, clean[self.metric]), *points, strict=True), marker="o", label=attack.replace("$", r"\$"))
        axes.set(xlabel="flipped edges", ylabel=self.metric)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.legend()
        if path is not None:
            with replacing(path if os.path.splitext(path)[1] else f"{path}.png") as partial:
                figure.savefig(partial, dpi=150)
        return figure
