"""Logs, metrics, traces, the status page, and findings about a service's health and batching."""

PERIOD_S = 300  # What the status page and the findings cover.
