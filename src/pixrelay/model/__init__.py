"""What a model says of itself, and what its user adds."""
