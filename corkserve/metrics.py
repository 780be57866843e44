"""BentoML's older name for `prometheus_client`."""

from __future__ import annotations

from typing import Any

import prometheus_client
from prometheus_client.parser import (
    text_string_to_metric_families as text_string_to_metric_families,
)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(prometheus_client, name)
