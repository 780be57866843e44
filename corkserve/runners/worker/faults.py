"""What a worker does about an exception from a model."""

from __future__ import annotations

import gc
import sys
import traceback

from corkserve.exceptions import CorkserveException
from corkserve.observability.logs import log


def log_fault(
    name: str, error: BaseException, *, always: bool = False, span: object = None
) -> None:
    """Log what the caller will not be told. A 4xx or a refusal is the caller's news, not ours."""
    is_known = isinstance(error, CorkserveException)
    if always or not is_known or error.error_code in (500, 501, 502):  # type: ignore[attr-defined]
        log.error("%s failed.", name, exc_info=error, extra={"span": span})


def is_out_of_memory(error: BaseException) -> bool:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(error, torch.cuda.OutOfMemoryError):
        return True
    # torch's CPU and MPS allocators raise a plain RuntimeError.
    signs = ("DefaultCPUAllocator: can't allocate memory", "MPS backend out of memory")
    is_allocator = type(error) is RuntimeError and any(sign in str(error) for sign in signs)
    return is_allocator or isinstance(error, MemoryError)


def release_memory(error: BaseException) -> None:
    """The traceback holds the failed call's tensors, and the retry needs their memory."""
    traceback.clear_frames(error.__traceback__)
    gc.collect()
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
