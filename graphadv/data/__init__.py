"""Reading, checking and batching the user's data."""
