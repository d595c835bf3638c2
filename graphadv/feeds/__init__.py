"""Feeds turn a problem into the scenes of each epoch, and score the model on it."""
