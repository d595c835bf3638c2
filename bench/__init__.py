"""Benchmarks, peers and experiments. Run them from the repository's root."""
