"""The asv suite. It times the same jobs as `python -m bench.speed`, without the peers."""

import sys
from pathlib import Path

# Last on the path, so that `bench` is found while graphadv is still the one that asv installed.
sys.path.append(str(Path(__file__).parents[2]))
