"""Serves an Inferless app as it is."""

from corkserve.adapters.inferless.lowering import load_application

__all__ = ["load_application"]
