"""What a client knows of a server's model, from its metadata."""

from typing import Any

from pixrelay.errors import BadInputError
from pixrelay.model.info import ModelInfo, published_fingerprint
from pixrelay.protocol.options import CANDIDATE_LABELS, Options
from pixrelay.protocol.texts import no_text_tower


class Description:
    def __init__(self, name: str, metadata: dict[str, Any]) -> None:
        self.name = name
        self.info = ModelInfo.from_metadata(metadata)
        self.fingerprint = published_fingerprint(metadata)  # None: the server is not pixrelay
        # Only 0.2.0, which ignores tiles, publishes has_hook. It does so for every detector.
        self._has_tiles = self.info.task == "detection" and "has_hook" not in metadata["properties"]

    def refusal_of(self, options: Options) -> BadInputError | None:
        """The error for an option that the server would ignore, giving another answer."""
        if self.info.has_custom_io:  # A hook or handler may read any.
            return None
        if CANDIDATE_LABELS in options and not self.info.text_tower:
            return no_text_tower(self.info).at(CANDIDATE_LABELS)
        if "tile" in options and not self._has_tiles:
            return BadInputError(
                f"tile: {self.name} is no detector on a server of pixrelay 0.3.0 or later"
            )
        if self.info.is_foreign and (asked := options.items() - {("normalize", "false")}):
            return BadInputError(
                f"{min(asked)[0]}: the server is not pixrelay, so it gives rows and takes no "
                "options; leave this one out, or call the server through a pixrelay transformer"
            )
        return None
