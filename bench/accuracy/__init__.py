"""Accuracy and robustness experiments."""
