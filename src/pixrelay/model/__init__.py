"""A model's description: what the model states, and what the user overrides."""
