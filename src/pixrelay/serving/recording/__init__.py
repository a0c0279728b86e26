"""`--record`: keeps a sample of the photos that were answered, with their answers."""
