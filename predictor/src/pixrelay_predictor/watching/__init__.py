"""What a model does that its outputs don't show, learned from its operations."""
