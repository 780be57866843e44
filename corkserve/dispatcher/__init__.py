"""Decides which requests run together, and when. No I/O, clock or asyncio: time is passed in."""

from corkserve.dispatcher.buckets import plan_buckets
from corkserve.dispatcher.core import CorkDispatcher
from corkserve.dispatcher.policy import BatchPolicy
from corkserve.dispatcher.records import (
    DEFAULT_PRIORITY,
    Batch,
    Decision,
    Refusal,
    RefusalReason,
    ReleaseReason,
    Request,
)
from corkserve.dispatcher.strategies import Strategy
from corkserve.dispatcher.waiting import Hold, Release, Waiting

__all__ = [
    "DEFAULT_PRIORITY",
    "Batch",
    "BatchPolicy",
    "CorkDispatcher",
    "Decision",
    "Hold",
    "Refusal",
    "RefusalReason",
    "Release",
    "ReleaseReason",
    "Request",
    "Strategy",
    "Waiting",
    "plan_buckets",
]
