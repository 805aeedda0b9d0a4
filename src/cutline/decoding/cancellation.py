"""Cooperative cancellation: long loops check a condition that the caller sets for the current thread."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar

_IS_CANCELLED: ContextVar[Callable[[], bool]] = ContextVar("is_cancelled", default=lambda: False)


@contextmanager
def set_cancel_condition(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """Within the block, `check_cancelled` raises once `is_cancelled` returns True."""
    token = _IS_CANCELLED.set(is_cancelled)
    try:
        yield
    finally:
        _IS_CANCELLED.reset(token)


def check_cancelled() -> None:
    """Raise `CancelledError` if the current thread's cancel condition is true."""
    if _IS_CANCELLED.get()():
        raise CancelledError
