"""Records of what a model was given and what it predicted."""

from corkserve.framework.monitors.base import MonitorBase
from corkserve.framework.monitors.files import DefaultMonitor
from corkserve.framework.monitors.registry import monitor

__all__ = ["DefaultMonitor", "MonitorBase", "monitor"]
