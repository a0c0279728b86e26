"""Infinity's own command line: POST /v1/embeddings, as OpenAI's."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from infinity_emb.cli import cli
from infinity_emb.inference import batch_handler
from infinity_emb.transformer.vision.torch_vision import TIMM

encode_pre = TIMM.encode_pre


def encode_whole_texts(self, items):
    """It cuts texts at the config's `max_length`, which is transformers' default of 20 tokens."""
    self.max_length = self.model.config.text_config.max_position_embeddings
    return encode_pre(self, items)


if __name__ == "__main__":
    # Each replica holds three threads of a pool that has one for each core and four more, so with
    # a replica on each core, no request would be answered.
    batch_handler.ThreadPoolExecutor = partial(ThreadPoolExecutor, 1024)
    TIMM.encode_pre = encode_whole_texts
    cli()
