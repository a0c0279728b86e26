"""Tiny seeded two-tower models with real tokenizers, and what their own library makes of them."""

import json
import warnings
from functools import cache

import numpy as np
import sentencepiece
import tokenizers
import torch
import transformers
from PIL import Image

FAMILIES = ("Siglip", "Siglip2", "CLIP")
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2}
VISION = TOWER | {"image_size": 224, "patch_size": 32}
TEXTS = [
    "a red shoe",
    "A RED Shoe!",
    "the dog's ball, and/or <a> cat",
    "  two\tdogs\n in  the snow ",
    "Straße café ΟΔΟΣ",
    "красная обувь",
    "赤い靴",
    "☕️ 🙂",
    "a cup </s> of tea",
    "",
]
_CORPUS = [
    "this is a photo of the quick brown fox that jumps over a lazy dog in the snow",
    "a red shoe, a cup of tea and two cats with a ball.",
    "straße café οδος красная обувь 赤い靴 🙂 0123456789",
]


def _siglip_tokenizer(scratch):
    """As the published one, it has a SentencePiece model and makes no mask."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS),
        model_prefix=scratch / "spiece",
        vocab_size=120,
        model_type="bpe",
        character_coverage=1.0,
        minloglevel=2,
    )
    file = str(scratch / "spiece.model")
    return transformers.SiglipTokenizer(file, model_input_names=["input_ids"])


def _pairs(corpus, before, **options):
    """The vocabulary and merges of a trained BPE."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = before
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, show_progress=False, **options)
    trained.train_from_iterator(corpus, trainer)
    model = json.loads(trained.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def _siglip2_tokenizer(_):
    """Unlike the published one, it pads on the left and makes a mask, as the class does."""
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    vocab, merges = _pairs(_CORPUS, tokenizers.pre_tokenizers.Metaspace(), special_tokens=special)
    return transformers.Siglip2Tokenizer(vocab=vocab, merges=merges, add_eos_token=True)


def _clip_tokenizer(_):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [("t", "h"), ("th", "e</w>"), ("r", "e"), ("re", "d</w>"), ("o", "f</w>")]
    tokens = [letter + end for end in ("", "</w>") for letter in letters]
    tokens += [*map("".join, merges), "<|startoftext|>", "<|endoftext|>"]
    vocab = {token: index for index, token in enumerate(tokens)}
    return transformers.CLIPTokenizer(vocab=vocab, merges=merges, model_max_length=77)


def write_towers(folder, family, seed=0):
    """SigLIP 2 at a fixed size is SigLIP's architecture, with another tokenizer."""
    (scratch := folder / "scratch").mkdir(parents=True)
    make = {"Siglip": _siglip_tokenizer, "Siglip2": _siglip2_tokenizer, "CLIP": _clip_tokenizer}
    (tokenizer := make[family](scratch)).save_pretrained(folder)
    kind = family.removesuffix("2")
    text = TOWER | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(seed)
    config = getattr(transformers, f"{kind}Config")(text_config=text, vision_config=VISION)
    model = getattr(transformers, f"{kind}Model")(config)
    with torch.no_grad():
        model.logit_scale.fill_(2.5)
        if kind == "Siglip":  # it answers from a padding token, which must see the text
            model.text_model.encoder.layers[0].self_attn.out_proj.weight.mul_(20)
            model.logit_bias.fill_(-1)
    model.save_pretrained(folder)
    getattr(transformers, f"{kind}ImageProcessor")().save_pretrained(folder)
    return folder


class Reference:
    """transformers' own answers."""

    def __init__(self, model):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        task = "zero-shot-image-classification"
        self.pipeline = transformers.pipeline(task, str(model), tokenizer=self.tokenizer)
        self.model = self.pipeline.model

    def texts(self, texts):
        """Unit vectors. Only SigLIP's texts have one length, so others go one at a time."""
        is_siglip = "siglip" in self.model.config.model_type
        padding, size = ({"padding": "max_length", "max_length": 64}, 8) if is_siglip else ({}, 1)
        with warnings.catch_warnings(action="ignore"):  # of a text that ends in the end token
            batches = [
                self.tokenizer(texts[at : at + size], return_tensors="pt", **padding)
                for at in range(0, len(texts), size)
            ]
        return self._vectors(self.model.get_text_features, batches)

    def photos(self, files):
        load, process = transformers.image_utils.load_image, self.pipeline.image_processor
        batches = (process(load(str(file)), return_tensors="pt") for file in files)
        return self._vectors(self.model.get_image_features, batches)

    def scores(self, file, labels, **options):
        return {e["label"]: e["score"] for e in self.pipeline(Image.open(file), labels, **options)}

    @staticmethod
    def _vectors(tower, batches):
        with torch.no_grad():
            vectors = np.concatenate([tower(**batch).pooler_output.numpy() for batch in batches])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


shared_reference = cache(Reference)
