"""corkserve's own log. Users' loggers are left as they set them."""

from __future__ import annotations

import logging
import time

log = logging.getLogger("corkserve")

TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%z"


def configure_logging(process_name: str) -> None:
    handler = logging.StreamHandler()
    name = process_name.replace("%", "%%")
    handler.setFormatter(
        logging.Formatter(f"%(asctime)s [%(levelname)s] [{name}] %(message)s", TIME_FORMAT)
    )
    for logger, level in ((log, logging.INFO), (logging.getLogger("uvicorn"), logging.WARNING)):
        logger.handlers[:] = [handler]
        logger.setLevel(level)
        logger.propagate = False


def line_prefix(process_name: str) -> str:
    """How an INFO line starts, for the access log, which is too busy to go through `logging`."""
    return f"{time.strftime(TIME_FORMAT)} [INFO] [{process_name}] "
