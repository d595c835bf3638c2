from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from graphadv_kernels import Graph, aggregate
from graphadv_kernels.runtime import launcher
from tests.helpers import random_edges, run_python


def work(seed):
    generator = torch.Generator().manual_seed(seed)
    graph = Graph(random_edges(3000, 100_000, seed), 3000)
    return aggregate(graph, torch.randn(3000, 7, generator=generator), None, "sym", True)


def test_same_bits_with_any_threads_and_torch_keeps_its_count():
    before, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(work(0))
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


def test_without_openmp(monkeypatch):
    expected = work(0)
    monkeypatch.setattr(launcher, "_openmp", None)
    assert torch.equal(work(0), expected)


def test_two_calling_threads():
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(work, range(8)))
    assert all(torch.equal(result, work(seed)) for seed, result in enumerate(results))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_after_a_parallel_kernel():
    expected = [work(seed) for seed in range(4)]
    loader = DataLoader(range(4), batch_size=None, collate_fn=work, num_workers=2, timeout=120)
    assert all(torch.equal(*pair) for pair in zip(loader, expected, strict=True))


def test_runs_alone_and_with_nowhere_to_cache():
    printed = run_python(
        """
        import sys
        sys.modules.update(dict.fromkeys(["triton", "torch_geometric", "graphadv"]))
        import torch
        from numba.core.caching import CacheImpl
        CacheImpl._locator_classes = []
        from graphadv_kernels import Graph, aggregate
        print(aggregate(Graph(torch.tensor([[0, 1], [1, 1]]), 2), torch.ones(2, 1)).tolist())
        """
    )
    assert printed.strip() == "[[0.0], [2.0]]"


def test_kernels_cached_by_different_processes_stay_apart(tmp_path):
    code = """
        import sys, torch
        from graphadv_kernels import Graph, aggregate
        graph = Graph(torch.tensor([[0], [1]]), 2)
        print([int(aggregate(graph, torch.ones(2, int(w))).sum()) for w in sys.argv[1:]])
        """
    for widths in ([], [3], [6], [3, 6]):
        assert run_python(code, *widths, NUMBA_CACHE_DIR=str(tmp_path)).strip() == str(widths)
