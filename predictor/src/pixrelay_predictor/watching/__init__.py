"""What a torch module does that its outputs don't show, learned from the operations of a run."""
