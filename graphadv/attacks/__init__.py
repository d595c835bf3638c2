"""`evaluate`, and one file for each attack."""
