"""How right a model's answers are: against labels, or against another build's answers."""
