"""Runs experiments in parallel, one thread each, and keeps every result so that work resumes."""

import json
import multiprocessing
import os
import statistics
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch

Job = tuple[Any, ...]  # a module-level function, then arguments that JSON can hold


def _start_worker() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")


def _key(job: Job) -> str:
    return json.dumps([job[0].__name__, *job[1:]], sort_keys=True)


class Runs:
    def __init__(self, file: Path, workers: int | None = None) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self.file, self.workers = file, workers or os.cpu_count()
        lines = file.read_text().splitlines() if file.exists() else []
        self.done = dict(json.loads(line) for line in lines if line.endswith("}]"))  # unless cut short
        self.pool = ProcessPoolExecutor(self.workers, multiprocessing.get_context("spawn"), _start_worker)

    def __call__(self, jobs: Iterable[Job]) -> list[dict[str, float]]:
        jobs = list(jobs)
        waiting = {_key(job): job for job in jobs if _key(job) not in self.done}
        started = {self.pool.submit(*job): key for key, job in waiting.items()}
        for future in as_completed(started):
            self.done[started[future]] = future.result()
            with self.file.open("a") as file:
                file.write(f"\n{json.dumps([started[future], future.result()])}\n")
        return [self.done[_key(job)] for job in jobs]

    def grid(
        self, job: Callable[[Any, Any, int], Job], rows: Iterable[Any], columns: Iterable[Any], seeds: int
    ) -> dict[tuple[Any, Any], list[dict[str, float]]]:
        """The results of each seed, for each row and column."""
        cells = [(row, column) for row in rows for column in columns]
        self(job(*cell, seed) for cell in cells for seed in range(seeds))
        return {cell: self(job(*cell, seed) for seed in range(seeds)) for cell in cells}


def mean(results: list[dict[str, float]], name: str) -> str:
    return f"{statistics.mean(result[name] for result in results):.3f}".lstrip("0")


def spread(results: list[dict[str, float]], name: str) -> str:
    """The mean ± the standard deviation over the seeds."""
    return f"{mean(results, name)} ±{statistics.stdev(result[name] for result in results):.3f}".replace("±0", "±")


def paired_lead(first: list[dict[str, float]], second: list[dict[str, float]], name: str) -> str:
    """The mean difference on the same nodes and seed, in points ± its standard error."""
    each = [100 * (a[name] - b[name]) for a, b in zip(first, second, strict=True)]
    return f"{statistics.mean(each):+.1f} ±{statistics.stdev(each) / len(each) ** 0.5:.1f}"
