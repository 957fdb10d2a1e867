"""Logs on stderr: lines for people, or a JSON object per line for collectors."""

import logging

from pythonjsonlogger.core import RESERVED_ATTRS
from pythonjsonlogger.json import JsonFormatter

from opblame.store.settings import Settings


class TextFormatter(logging.Formatter):
    """Appends a record's `extra` fields, quoted, since some hold users' text."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = (f"{key}={value!r}" for key, value in vars(record).items() if key not in RESERVED_ATTRS)
        return " ".join([super().formatMessage(record), *fields])


def configure_logs(settings: Settings) -> None:
    handler = logging.StreamHandler()
    if settings.log_format == "json":
        names = {"levelname": "level", "name": "logger"}
        handler.setFormatter(JsonFormatter(["levelname", "name", "message"], rename_fields=names, timestamp=True))
    else:
        handler.setFormatter(TextFormatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("opblame").setLevel(logging.INFO)
    # DBOS gives its logger a handler of its own unless it finds one there.
    dbos = logging.getLogger("dbos")
    dbos.handlers, dbos.propagate = [handler], False
    dbos.setLevel(logging.WARNING)
