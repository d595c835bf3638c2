"""Ratios against the peers, from interleaved runs in one process."""
