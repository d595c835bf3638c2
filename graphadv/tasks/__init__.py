"""The loss, the consistency loss and the score for each kind of label."""
