"""A model such as CLIP as a zero-shot classifier, as transformers' pipeline runs it."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.functional import normalize

from pixrelay.errors import StartupError
from pixrelay.settings import Scores

TEMPLATE = "This is a photo of {}."
_TEXTS_AT_ONCE = 64


def image_features(model: Any, images: torch.Tensor) -> torch.Tensor:
    return _pooled(model.get_image_features(pixel_values=images))


class ZeroShot(torch.nn.Module):
    """Gives `logits_per_image`. The texts are encoded once, here."""

    texts: torch.Tensor

    def __init__(self, model: Any, folder: Path, labels: tuple[str, ...]) -> None:
        super().__init__()
        is_siglip = "siglip" in model.config.model_type
        self.model = model.eval()
        self.scores: Scores = "sigmoid" if is_siglip else "softmax"
        self.bias = float(getattr(model, "logit_bias", torch.zeros(())).detach())
        load: Any = transformers.AutoTokenizer.from_pretrained
        tokenizer = load(folder, local_files_only=True, trust_remote_code=False)
        # SigLIP was trained on texts that were all padded to one length.
        padding = {"padding": "max_length", "max_length": 64} if is_siglip else {"padding": True}
        texts = [TEMPLATE.format(label) for label in labels]
        self._tokens = dict(tokenizer(texts, return_tensors="pt", truncation=True, **padding))
        with torch.no_grad():
            features = [
                _pooled(model.get_text_features(**self._some_tokens(start)))
                for start in range(0, len(texts), _TEXTS_AT_ONCE)
            ]
            scale = getattr(model, "logit_scale", torch.zeros(())).exp()
            self.register_buffer("texts", scale * normalize(torch.cat(features), dim=-1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return normalize(image_features(self.model, images), dim=-1) @ self.texts.T + self.bias

    def check(self, image: torch.Tensor) -> None:
        """Some families compare their towers in another way."""
        with torch.no_grad():
            theirs = self.model(pixel_values=image, **self._some_tokens(0)).get("logits_per_image")
            ours = self(image)[:, :_TEXTS_AT_ONCE]
        if theirs is None or not torch.allclose(ours, theirs, atol=1e-3):
            raise StartupError(
                f"{type(self.model).__name__} scores texts otherwise than CLIP and SigLIP do; "
                "leave --labels out, or build the classifier in FILE.py"
            )

    def _some_tokens(self, start: int) -> dict[str, torch.Tensor]:
        return {name: rows[start : start + _TEXTS_AT_ONCE] for name, rows in self._tokens.items()}


def _pooled(features: Any) -> torch.Tensor:
    """Releases of transformers differ in what they return."""
    pooled: torch.Tensor = getattr(features, "pooler_output", features)
    return pooled
