"""Calls a server by any of the three protocols: for users, and for the transformer."""
