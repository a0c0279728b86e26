"""Figures and their bounds."""


class Report:
    def __init__(self):
        self.misses = 0

    def check(self, what, figure, bound, holds):
        self.misses += not holds
        print(f"  {'ok  ' if holds else 'MISS'} {what}: {figure}  [{bound}]", flush=True)
