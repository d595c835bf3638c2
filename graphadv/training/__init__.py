"""What the trainer is made of: the optimiser, scoring, memory planning and several processes."""
