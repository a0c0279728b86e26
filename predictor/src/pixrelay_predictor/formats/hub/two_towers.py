"""A model such as SigLIP or CLIP: its text tower, and a zero-shot classifier made with that."""

import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.functional import normalize

from pixrelay.errors import StartupError, first_line, quoted
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.facts import TextTower
from pixrelay.settings import Scores
from pixrelay.tasks.zero_shot import TEMPLATE
from pixrelay_predictor.analysis.probing import Trial, disagreement
from pixrelay_predictor.analysis.texts import TRIAL_TEXTS, trial_rows
from pixrelay_predictor.engines.tokenizer import SiglipRules, Tokenization
from pixrelay_predictor.engines.torch_engine import TorchEngine
from pixrelay_predictor.pytorch import TorchModel
from pixrelay_predictor.pytorch.text_tower import TorchTexts

log = logging.getLogger(__name__)

_TEXTS_AT_ONCE = 64
_SIGLIP_LENGTH = 64  # it was trained on texts that were all padded to one length

Step = Callable[[torch.Tensor], torch.Tensor]


def image_features(model: Any, images: torch.Tensor) -> torch.Tensor:
    return _pooled(model.get_image_features(pixel_values=images))


class Library:
    """Encodes texts as transformers' zero-shot pipeline does. Ours are checked against this."""

    def __init__(self, model: Any, folder: Path, recipe: Recipe) -> None:
        load: Any = transformers.AutoTokenizer.from_pretrained
        self.model = model.eval()
        self.tokenizer = load(folder, local_files_only=True, trust_remote_code=False)
        self.is_siglip = "siglip" in model.config.model_type
        self.max_tokens: int = min(
            model.config.text_config.max_position_embeddings,
            _SIGLIP_LENGTH if self.is_siglip else self.tokenizer.model_max_length,
        )
        self.scores: Scores = "sigmoid" if self.is_siglip else "softmax"
        self.scale = float(getattr(model, "logit_scale", torch.zeros(())).detach().exp())
        self.bias = float(getattr(model, "logit_bias", torch.zeros(())).detach())
        self._check_scores(torch.linspace(-2, 2, int(np.prod(recipe.shape))).view(1, *recipe.shape))

    def tokens(self, texts: Sequence[str]) -> dict[str, torch.Tensor]:
        padding = "max_length" if self.is_siglip else True
        options = {"padding": padding, "truncation": True, "max_length": self.max_tokens}
        return dict(self.tokenizer([*texts], return_tensors="pt", **options))

    @torch.no_grad()
    def vectors(self, texts: Sequence[str]) -> torch.Tensor:
        parts = (texts[at : at + _TEXTS_AT_ONCE] for at in range(0, len(texts), _TEXTS_AT_ONCE))
        return torch.cat([_pooled(self.model.get_text_features(**self.tokens(p))) for p in parts])

    @torch.no_grad()
    def _check_scores(self, image: torch.Tensor) -> None:
        """Refuses a model that doesn't score by scaled cosine similarity, as CLIP and SigLIP do."""
        texts = TRIAL_TEXTS[:1]
        theirs = self.model(pixel_values=image, **self.tokens(texts)).get("logits_per_image")
        photo, text = image_features(self.model, image), self.vectors(texts)
        ours = self.scale * normalize(photo, dim=-1) @ normalize(text, dim=-1).T + self.bias
        if theirs is None or not torch.allclose(ours, theirs, atol=1e-3):
            raise StartupError(
                f"{type(self.model).__name__} scores texts otherwise than CLIP and SigLIP do; "
                "build the classifier in FILE.py"
            )


class ZeroShot(torch.nn.Module):
    """Gives `logits_per_image`. The labels are encoded once, here, so no text tower is kept."""

    texts: torch.Tensor

    def __init__(self, library: Library, labels: Sequence[str]) -> None:
        super().__init__()
        self.model, self.bias = library.model, library.bias
        texts = [TEMPLATE.format(label) for label in labels]
        for label, text in zip(labels, texts, strict=True):
            if (count := len(library.tokenizer(text).input_ids)) > library.max_tokens:
                raise StartupError(
                    f"the label {quoted(label)} is too long: its sentence has {count} tokens, "
                    f"and the limit is {library.max_tokens} tokens"
                )
        self.register_buffer("texts", library.scale * normalize(library.vectors(texts), dim=-1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return normalize(image_features(self.model, images), dim=-1) @ self.texts.T + self.bias


class _Texts(torch.nn.Module):
    def __init__(self, model: Any, then: Step) -> None:
        super().__init__()
        self.model, self.then = model, then

    def forward(self, ids: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return self.then(_pooled(self.model.get_text_features(input_ids=ids, attention_mask=mask)))


def with_texts(
    photos: TorchModel, model: Any, folder: Path, name: str, then: Step = lambda vectors: vectors
) -> TorchModel:
    """Adds the text tower, followed by `then`, unless our results differ from transformers'."""
    try:
        library = Library(model, folder, photos.facts.recipe or Recipe())
        texts = _proved(library, then)
    except Exception as error:  # each family has its own code
        cause = str(error) if isinstance(error, StartupError) else first_line(error)
        log.warning("%s takes no texts: %s", name, cause)
        return photos
    tower = TextTower(
        max_tokens=library.max_tokens,
        width=next(iter(texts.trials[0].outputs.values())).shape[1],
        scale=library.scale,
        bias=library.bias,
        scores=library.scores,
        tokenizer=texts.tokenization.digest(texts.vocabulary),
    )
    return replace(photos, facts=replace(photos.facts, text_tower=tower), texts=texts)


def _proved(library: Library, then: Step) -> TorchTexts:
    tokenization, vocabulary = _tokenization(library)
    tokenize = tokenization.tokenizer(vocabulary)
    with warnings.catch_warnings(action="ignore"):  # it warns of a text that ends in the end token
        theirs = library.tokenizer([*TRIAL_TEXTS]).input_ids
    for text, ids in zip(TRIAL_TEXTS, theirs, strict=True):
        if tokenize(text) != ids:
            raise StartupError(f"its tokenizer needs transformers' own code for {quoted(text)}")
    rows = trial_rows(tokenize, library.max_tokens)
    # The reference encodes each text alone, so this also checks that batching changes nothing.
    whole = (*TRIAL_TEXTS[:2], TRIAL_TEXTS[2] * library.max_tokens)
    vectors = then(torch.cat([library.vectors([text]) for text in whole])).detach().numpy()
    parts = (
        [slice(0, 2), slice(2, 3)] if library.is_siglip else [slice(0, 2), slice(0, 3), slice(1)]
    )
    trials = [Trial(tokenization.inputs(rows[p]), {"output-0": vectors[p]}) for p in parts]
    if library.is_siglip:
        _keep_only_last_token(library.model.text_model.encoder.layers[-1])
    module = _Texts(library.model, then).eval()
    if problem := disagreement(TorchEngine(module), trials):
        raise StartupError(f"its vectors change in a batch, {problem}")
    return TorchTexts(module, tokenization, vocabulary, trials)


def _tokenization(library: Library) -> tuple[Tokenization, bytes]:
    """Returns the tokenizer's settings and its vocabulary."""
    own, rules = library.tokenizer, None
    if type(own).__name__ == "SiglipTokenizer":
        vocabulary = own.sp_model.serialized_model_proto()
        rules = SiglipRules(
            lower_case=own.do_lower_case,
            special_tokens=dict(own.added_tokens_encoder),
            unknown_token=own.unk_token,
            end_id=own.eos_token_id,
        )
    else:
        vocabulary = own.backend_tokenizer.to_str().encode()
    tokenization = Tokenization(
        siglip=rules,
        padding_id=own.pad_token_id,
        pads_left=library.is_siglip and own.padding_side == "left",
        fixed_length=library.max_tokens if library.is_siglip else None,
        has_mask="attention_mask" in own.model_input_names,
    )
    return tokenization, vocabulary


def _keep_only_last_token(layer: Any) -> None:
    """SigLIP pools only its last token, so the last layer can drop the others after attention.

    That saves a sixteenth of a base model's arithmetic.
    """
    for part in (layer.self_attn.out_proj, layer.mlp):
        part.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:])


def _pooled(features: Any) -> torch.Tensor:
    """Releases of transformers differ in what they return."""
    pooled: torch.Tensor = getattr(features, "pooler_output", features)
    return pooled
