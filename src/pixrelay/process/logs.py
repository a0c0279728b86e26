"""Log lines as text or JSON. A message is one line, whatever a caller put into it."""

import json
import logging
from datetime import UTC, datetime

from pixrelay.settings import ServerSettings

_FIELDS = ("request_id", "model", "version", "protocol", "status", "seconds")


class _Formatter(logging.Formatter):
    def __init__(self, service: str, as_json: bool) -> None:
        super().__init__()
        self._service = service
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), record.getMessage()
        fields = {name: getattr(record, name) for name in _FIELDS if hasattr(record, name)}
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            entry = {"time": time, "level": level, "service": self._service, "message": message}
            return json.dumps(entry | fields | ({"exception": trace} if trace else {}))
        details = "".join(f" {name}={value!r}" for name, value in fields.items())
        lines = [f"{time} {level} {self._service}: {message}{details}", *trace.splitlines()]
        return "\n    ".join(map(_printable, lines))


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC logs a stack trace whenever a caller hangs up while its reply is on the way."""
    return not record.exc_info or type(record.exc_info[1]).__name__ != "ExecuteBatchError"


def configure(service: str, settings: ServerSettings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(service, settings.log_format == "json"))
    handler.addFilter(_is_news)
    level = getattr(logging, settings.log_level.upper())
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.captureWarnings(True)
    for package in ("pixrelay", f"pixrelay_{service}"):
        logging.getLogger(package).setLevel(level)
