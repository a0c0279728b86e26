"""The service that turns images into tensors and forwards them. Nothing here is public."""
