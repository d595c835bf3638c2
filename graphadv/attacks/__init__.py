"""`evaluate`: a model's score on one graph's nodes, against the budget of attacks on its edges."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from graphadv.attacks.blind import dice_flips, random_flips
from graphadv.attacks.gradient import gradient_flips
from graphadv.attacks.lure import lure_flips
from graphadv.attacks.report import Robustness
from graphadv.attacks.victim import Victim
from graphadv.data.checks import check_inputs
from graphadv.data.problem import Problem, edges_of, fields_of, read, tensor
from graphadv.edges import both_ways
from graphadv.models import BuiltIn
from graphadv.models.hosted import Hosted
from graphadv.models.network import Network, frozen
from graphadv.settings import ATTACKS, Settings
from graphadv.training import own_random_state
from graphadv_kernels import Adjacency, Graph
from graphadv_kernels.runtime.backends import widened

_MARGINS = (2.5, 5.0)  # of the two largest logits, in the median


def evaluate(
    model: nn.Module,
    data: Any,
    attacks: Sequence[str] = ("random", "dice", "prbcd", "lure"),
    budgets: Sequence[float] = (0.05, 0.1, 0.25),
    *,
    graphs: Mapping[str, Any] | None = None,
    split: Any = None,
    nodes: str | Tensor = "test",
    local_budget: bool = False,
    attack_options: Mapping[str, Any] | None = None,
    task: str | None = None,
    metric: str | None = None,
    fold: int = 0,
    seed: int = 0,
) -> Robustness:
    """Score `nodes` on the clean graph, under each attack at each budget, and on each of `graphs`.

    `attacks` are among "random", "dice", "lure", "prbcd" and "grbcd"; `attack_options` go to PyG's last two.
    A budget is a share of the graph's edges or, with `local_budget`, of the scored nodes' edges.
    `graphs` maps names to attacked graphs: an `edge_index`, a `Data`, a SciPy matrix or its `.npz`.
    `nodes` is "train", "valid", "test", or ids. `split`, `task`, `metric`, `fold` and `seed` read
    the data as they do in `train_fast`. Stock PyG layers are accelerated in place.
    """
    attacks = [attacks] if isinstance(attacks, str) else list(attacks)
    if unknown := [name for name in attacks if name not in ATTACKS]:
        raise ValueError(f"attacks must be among {ATTACKS}, not {unknown[0]!r}")
    if wrong := [share for share in budgets if not 0 <= share <= 10]:
        raise ValueError(f"budgets are shares of the edges from 0 to 10, such as 0.05, not {wrong[0]}")
    network = model if isinstance(model, Network) else Hosted(model)
    problem, scored = _read(data, split, nodes, Settings(task=task, metric=metric, fold=fold, seed=seed))
    if problem.task is None or problem.y is None or (problem.task.kind != "multiclass" and set(attacks) - {"random"}):
        raise ValueError("attacks other than 'random' need y to be one class for each node")
    device = next(network.parameters(), problem.edge_index).device

    with own_random_state(device, seed), torch.no_grad(), frozen(network):
        target = _Target(network, problem, scored, device)
        victim, edges = target.victim, float(len(target.victim.keys))
        if local_budget:
            edges = float(torch.isin(victim.ends_of(victim.keys), target.scored).sum()) / 2
        rows = [("clean", 0.0, 0, target.score(target.clean.edge_index, target.clean.edge_weight))]
        for name, graph in (graphs or {}).items():
            edge_index, weight = target.read(name, graph)
            flips = victim.flips_to(edge_index)
            rows.append((str(name), len(flips) / max(edges, 1), len(flips), target.score(edge_index, weight)))
        for name in attacks:
            for share in budgets:
                flips = target.attack(name, int(share * edges), dict(attack_options or {}))
                rows.append((name, share, len(flips), target.score(*victim.flipped(flips))))
    names = "attack", "budget", "flips", problem.task.metric
    return Robustness(problem.task.metric, [dict(zip(names, row, strict=True)) for row in rows])


def _read(data: Any, split: Any, nodes: Any, settings: Settings) -> tuple[Problem, Tensor]:
    if not isinstance(nodes, str):
        split, nodes = {"test": nodes}, "test"
    problem = read(data, split, settings, training=False)
    if problem.graph_level:
        raise ValueError("evaluate attacks one graph with labelled nodes, but data holds many graphs")
    if nodes not in problem.split or not len(scored := problem.labelled(nodes)):
        raise ValueError(f"nodes={nodes!r} selects no labelled node")
    return problem, scored


class _Target:
    """A model on one graph's features, to be run with any edges."""

    def __init__(self, network: Network, problem: Problem, scored: Tensor, device: torch.device) -> None:
        assert problem.task is not None and problem.y is not None
        self.network, self.task = network, problem.task
        self.y, self.scored = problem.y.to(device), scored.to(device)
        x = problem.compact() if isinstance(network, BuiltIn) else problem.x
        given = (None if t is None else t.to(device) for t in (x, problem.edge_index, problem.edge_weight))
        scene = network.encoded(network.scene(*given))
        graph, weight = scene.adjacency.graph, scene.adjacency.weight
        self.clean, self.victim = (replace(scene, edge_index=graph.edge_index()), Victim.of(graph, weight))

    def predict(self, edge_index: Tensor, weight: Tensor | None) -> Tensor:
        if isinstance(self.network, BuiltIn):  # whatever needs no graph is computed only once
            graph = Graph(edge_index, self.victim.nodes, self.network.backend)
            out = self.network.run(self.clean.on_graph(Adjacency(graph, weight)))
            return widened(self.network.output(out))
        return widened(self.network(self.clean.x, edge_index, weight))

    def logits(self, edge_index: Tensor, weight: Tensor | None) -> Tensor:
        return self.task.two_sided(self.predict(edge_index, weight))

    def score(self, edge_index: Tensor, weight: Tensor | None) -> float:
        out = self.predict(edge_index, weight)
        self.task.check_output(out, self.victim.nodes)
        return self.task.score(out[self.scored], self.y[self.scored])

    def read(self, name: str, graph: Any) -> tuple[Tensor, Tensor | None]:
        if isinstance(graph, str | os.PathLike):
            from scipy.sparse import load_npz

            graph = load_npz(graph)
        graph, size = tensor(graph), (self.victim.nodes, self.victim.nodes)
        if not isinstance(graph, Tensor):
            fields = fields_of(graph)
            edge_index, weight = fields["edge_index"], fields["edge_weight"]
        elif graph.layout == torch.strided and not graph.is_floating_point():
            edge_index, weight = graph, None
        elif graph.shape == size:
            edge_index, weight = edges_of(graph)
        else:
            raise ValueError(f"graphs[{name!r}] has shape {tuple(graph.shape)}, but the data has {size[0]} nodes")
        check_inputs(None, weight)
        checked, weight = (
            Graph(edge_index.to(self.y.device), size),
            None if weight is None else weight.to(self.y.device),
        )
        if self.network.undirected:
            checked, weight, _ = both_ways(checked, weight, None)
        return checked.edge_index(), weight

    def attack(self, name: str, budget: int, options: dict[str, Any]) -> Tensor:
        victim = self.victim
        if name == "random" or budget == 0:
            flips = random_flips(victim, budget)
        elif name == "dice":
            flips = dice_flips(victim, budget, self.y)
        elif name == "lure":
            flips = lure_flips(victim, budget, self.logits, self.y, self.scored)
        elif not self._has_edge_gradient():
            flips = victim.keys[:0]
        else:
            flips = gradient_flips(
                victim, budget, self._log_probabilities, self.y, self.scored, name == "grbcd", options
            )
        if len(flips) > budget:
            raise RuntimeError(f"{name} made {len(flips)} flips with a budget of {budget}")
        return flips

    def _log_probabilities(self, edge_index: Tensor, weight: Tensor | None) -> Tensor:
        return (self.logits(edge_index, weight) * self._confidence).log_softmax(1)

    @cached_property
    def _confidence(self) -> float:
        """A factor on the logits. It changes no prediction, but decides whether an attack has gradients to follow.

        Those of a very sure model vanish, and those of a very unsure one do not tell near misses from far ones.
        """
        with torch.no_grad():
            out = self.logits(self.clean.edge_index, self.clean.edge_weight)
        margin = -float(out[self.scored].topk(2)[0].diff().median())
        return min(max(margin, _MARGINS[0]), _MARGINS[1]) / margin if margin > 0 else 1.0

    def _has_edge_gradient(self) -> bool:
        """False for an MLP. An error if the model uses edges in a way that hides them from attack."""
        edge_index = self.clean.edge_index
        with torch.enable_grad():
            weight = torch.ones_like(edge_index[0], dtype=self.network.dtype).requires_grad_()
            if (out := self.predict(edge_index, weight)).requires_grad:
                return True
        if not torch.equal(out, self.predict(edge_index[:, :0], weight.detach()[:0])):
            raise ValueError("no gradient reaches the edges through model; attack it with 'lure', 'dice' or 'random'")
        return False
