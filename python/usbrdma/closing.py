"""Closes channels and groups at the end of a `with` block, and at exit."""

import atexit
import os
import sys
import warnings
import weakref
from types import TracebackType
from typing import Self

from usbrdma import _core
from usbrdma.errors import Error
from usbrdma.operation import Operation


class Closable:
    """After an exception, a `with` block does not raise a second one for a close that fails."""

    def _prepare_close(self) -> _core.Operation[None]:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            self._prepare_close().run()
        except Error as failure:
            if error is None:
                raise
            error.add_note(f"Closing then failed too: {failure}")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            await Operation(self._prepare_close())
        except Error as failure:
            if error is None:
                raise
            error.add_note(f"Closing then failed too: {failure}")


still_open: weakref.WeakSet[Closable] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Delivers what was sent. After an uncaught exception it is better that peers see the loss at once."""
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        return
    closes = [each._prepare_close() for each in list(still_open)]
    for close in closes:
        close.start()
    for close in closes:
        try:
            close.run()
        except Error as failure:
            warnings.warn(f"usbrdma: at exit: {failure}", RuntimeWarning, stacklevel=1)


os.register_at_fork(after_in_child=still_open.clear)
