"""A worker's log: one JSON object a line."""

import datetime
import json
import logging
from typing import Any

logger = logging.getLogger("plait.worker")
logger.addHandler(logging.NullHandler())


def log(event: str, level: int = logging.INFO, **fields: Any) -> None:
    logger.log(level, event, extra={"fields": fields}, exc_info=level >= logging.ERROR)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "event": record.msg, **vars(record)["fields"]}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def to_stderr(level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json())
    logger.addHandler(handler)
    logger.setLevel(level)
