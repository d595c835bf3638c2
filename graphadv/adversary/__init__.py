"""The inner maximisation of Algorithm 1: one file for each perturbation."""
