"""What the adversary maximises, and what the model then minimises."""
