"""A model with no torch, whose answer, delay or failure the caller picks."""

import json
import time

import pixrelay


class Preprocess:
    def __init__(self):
        self.refusals = {}

    def process(self, body, state, collect):
        order, _, value = body.decode().partition(" ")
        if order == "sleep":
            time.sleep(float(value))
        if order == "raise":
            raise getattr(pixrelay, value)("as asked")
        if order == "full" and self.refusals.setdefault(value, 0) < 2:
            self.refusals[value] += 1
            raise pixrelay.OverloadedError("full")
        return json.loads(value)
