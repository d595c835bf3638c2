"""From a data set to the batches of each epoch."""
