"""Importing, and the first call with a cold and a warm compile cache."""

import tempfile
from typing import ClassVar

from bench.speed.epochs import FIRST_CALL, first_call
from bench.speed.graphs import tiny


def timeraw_import() -> str:
    return "from graphadv import train_fast"


class FirstCall:
    param_names: ClassVar = ["call", "cache"]
    params: ClassVar = [list(FIRST_CALL)[: 1 if tiny() else None], ["cold", "warm"]]
    unit = "seconds"

    def track_seconds(self, call: str, state: str) -> float:
        with tempfile.TemporaryDirectory() as cache:
            return [first_call(call, cache) for _ in range(1 + (state == "warm"))][-1]
