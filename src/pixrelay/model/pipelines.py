"""A pipeline's definition: a detector, and a second model that sees a crop of each box."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from pixrelay.errors import quoted


def _model_and_version(text: str) -> str:
    name, _, version = text.partition("/")
    if not name or (version and not version.isdecimal()):
        raise ValueError(
            f"expected a served model's name, as species or species/2; got {quoted(text)}"
        )
    return text


def _as_list(classes: Any) -> Any:
    if classes in ([], ""):
        raise ValueError("name at least one, or leave it out to keep every box")
    return [classes] if isinstance(classes, str) else classes


_Member = Annotated[str, AfterValidator(_model_and_version)]


class Pipeline(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    detect: _Member
    then: _Member
    classes: Annotated[tuple[str, ...] | None, BeforeValidator(_as_list)] = None  # None: all
    margin: Annotated[float, Field(ge=0, le=10)] = 0  # on every side, as a share of the box

    @property
    def members(self) -> list[tuple[str, str]]:
        """The two models' names, each with its version. An empty version follows the traffic."""
        return [text.partition("/")[::2] for text in (self.detect, self.then)]
