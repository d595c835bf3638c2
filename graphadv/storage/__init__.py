"""Results and checkpoints, and the files that they are kept in."""
