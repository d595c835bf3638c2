"""The paper's fully connected graph: every edge and every absent pair is perturbed."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from graphadv.adversary.edges import START, EdgeWeights, absent_eps
from graphadv.batch import GraphBatch, View
from graphadv.settings import AdversarySettings
from graphadv.training.memory import available_bytes, gib
from graphadv_kernels.all_pairs import AbsentPairs, FullAdjacency
from graphadv_kernels.all_pairs.codes import MAX_STEPS, Box


def check_all_pairs(nodes: int, symmetric: bool, settings: AdversarySettings, device: object) -> None:
    """Refuse what `candidates="all"` cannot hold: one byte for each pair, or two if directed."""
    if settings.inner_steps > MAX_STEPS:
        raise ValueError(f"steps must be at most {MAX_STEPS} with candidates='all', not {settings.steps}")
    needed, free = nodes**2 * (1 if symmetric else 2), available_bytes(device)
    if needed > free / 2:
        raise ValueError(
            f"candidates='all' needs {gib(needed)} for the {nodes**2:,} pairs of {nodes:,} nodes, more "
            f"than half of the {gib(free)} available; use candidates=1.0 to sample absent pairs"
        )


class AllPairs(EdgeWeights):
    def __init__(self, given: GraphBatch, settings: AdversarySettings, key: int) -> None:
        super().__init__(given, settings, key, candidates=0)
        assert given.coalesced is not None
        graph, eps = self.base.graph, absent_eps(settings, given.coalesced.eps)
        check_all_pairs(graph.num_targets, self.base.symmetric, settings, graph.device)
        if settings.candidate_eps is None:  # all absent pairs together weigh no more than the edges
            pairs = graph.num_targets**2 if given.batch is None else int(given.batch.bincount().square().sum())
            eps *= min(graph.num_edges / max(pairs - graph.num_edges, 1), 1)
        start = 1e30 if settings.attack == "noise" else START * eps
        self.pairs = AbsentPairs(self.base, Box(eps, self.fraction * eps, start, key), given.batch)
        self.degree += self.pairs.degree

    def ascend(self, grads: Sequence[Tensor | None]) -> None:
        super().ascend(grads)
        self.pairs.step_(grads[1])
        self.degree += self.pairs.degree

    def apply(self, view: View) -> View:
        return replace(view, adjacency=FullAdjacency(super().apply(view).adjacency, self.pairs))


def edge_weights(graph: GraphBatch, settings: AdversarySettings, key: int) -> EdgeWeights:
    if settings.candidates == "all":
        return AllPairs(graph, settings, key)
    return EdgeWeights(graph, settings, key, settings.candidates)
