"""What a model does but does not state, learned by running it and from its operations."""
