"""On a GPU, torch's radix sort is the right kernel already."""

from graphadv_kernels.graph.reference import group, survey

__all__ = ["group", "survey"]
