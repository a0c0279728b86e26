"""Codecs without I/O, shared by the servers and the client."""
