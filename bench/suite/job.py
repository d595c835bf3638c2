"""The time and the peak memory of one job."""

from abc import ABC, abstractmethod
from typing import Any

from bench.speed.measure import Job, seconds


class Measured(ABC):
    @abstractmethod
    def setup(self, *parameters: Any, **_: Any) -> None:
        """Give `warm` the job."""

    def warm(self, job: Job) -> None:
        self.job = job
        job()

    def time_job(self, *parameters: object) -> None:
        seconds(self.job)

    def peakmem_job(self, *parameters: object) -> None:
        self.job()
