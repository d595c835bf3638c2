"""The same work on stock PyTorch and on PyG, written as a careful user would."""
