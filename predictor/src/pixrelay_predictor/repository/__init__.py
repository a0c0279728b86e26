"""A repository of models and their versions, in Triton's layout."""
