"""The options in a query. One that nothing would read is refused, since it is likely misspelt."""

from collections.abc import Iterable, Sequence

from starlette.datastructures import QueryParams

from pixrelay.errors import BadInputError, quoted
from pixrelay.model.info import ModelInfo
from pixrelay.protocol import jsontext
from pixrelay.protocol.options import CANDIDATE_LABELS, Options
from pixrelay.protocol.texts import no_text_tower
from pixrelay.tasks import parameters_of


def from_query(query: QueryParams, info: ModelInfo, of_route: Sequence[str]) -> Options:
    """Converts a repeated key into the JSON list that a body would have held."""
    check_known(query, info, of_route)
    lists = (each["name"] for each in parameters_of(info) if each["schema"]["type"] == "array")
    return {
        **query,
        **{name: jsontext.dumps(query.getlist(name)).decode() for name in lists if name in query},
    }


def check_known(names: Iterable[str], info: ModelInfo, of_route: Sequence[str] = ()) -> None:
    if info.has_custom_io:  # a hook or handler may read any
        return
    known = [*(each["name"] for each in parameters_of(info)), *of_route]
    for name in names:
        if name == CANDIDATE_LABELS and name not in known:
            raise no_text_tower(info).at(name)
        if name not in known:
            takes = ", ".join(known) or "none"
            raise BadInputError(f"unknown option {quoted(name)}; here, {info.name} takes {takes}")
