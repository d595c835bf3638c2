"""The built-in models, one to a file, and the wrapper of a user's model."""
