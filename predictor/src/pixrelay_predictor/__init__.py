"""The service that runs a model. Nothing here is public."""
