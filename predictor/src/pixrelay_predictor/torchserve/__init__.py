"""Runs the handler of a TorchServe archive in this process."""
