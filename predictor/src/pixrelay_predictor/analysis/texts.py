"""The texts on which a tokenizer and a text tower are compared with their originals."""

import numpy as np

from pixrelay.serving.texts import NO_TOKEN, Tokenize
from pixrelay.tensors import Array

TRIAL_TEXTS = (
    "a cup",
    "This is a photo of a Red Shoe.",
    "two dogs that play in the snow beside a wooden house, on a bright day",
    "",
    "  THE dog's\tball,\n(3.5\u00a0kg) -- and/or <b>not</b>?! ",
    "Straße, café, cafe\u0301, İstanbul, ΟΔΟΣ, ﬁsh ½",
    "Красная обувь",
    "赤い靴と一杯咖啡、커피",
    "حذاء أحمر",
    "लाल जूता",
    "🙂 👩\u200d👩\u200d👧 ☕\ufe0f",
    "a ▁cat </s> <unk> <eos> <|endoftext|> [SEP]",
    "</s>",
)


def trial_rows(tokenize: Tokenize, max_tokens: int) -> Array:
    """Token ids for three texts: two short ones of different lengths, and one of `max_tokens`."""
    rows = np.full((3, max_tokens), NO_TOKEN, np.int32)
    for row, text in zip(rows, (*TRIAL_TEXTS[:2], TRIAL_TEXTS[2] * max_tokens), strict=True):
        *ids, end = tokenize(text)
        row[: min(len(ids) + 1, max_tokens)] = [*ids[: max_tokens - 1], end]
    return rows
