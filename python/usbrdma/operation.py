"""Operations in flight, and the decorators that give each call a blocking form and a `start` form."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Generator
from types import MethodType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

from usbrdma import _core

if TYPE_CHECKING:
    import asyncio

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")


def milliseconds(seconds: float | None) -> int | None:
    if seconds is None:
        return None
    if not seconds > 0:
        raise ValueError(f"a timeout must be a positive number of seconds, not {seconds}")
    return math.ceil(min(seconds, 1e9) * 1000)


class Callbacks:
    """Calls a function when an operation ends. Its owner calls `dispatch` when `fileno` is readable."""

    def __init__(self) -> None:
        self._queue = _core.Completions()
        self._tokens = itertools.count()
        self._waiting: dict[int, Callable[[], object]] = {}

    def fileno(self) -> int:
        return self._queue.fileno()

    def add(self, operation: _core.Operation[Any], callback: Callable[[], object]) -> None:
        token = next(self._tokens)
        self._waiting[token] = callback
        operation.notify(self._queue, token)

    def dispatch(self) -> None:
        for token in self._queue.take():
            self._waiting.pop(token)()


_callbacks_of: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Callbacks] = weakref.WeakKeyDictionary()


class Operation(Generic[T]):
    """A call in flight, from a `start` form. It goes on while the program computes.

    It keeps its buffers alive. Dropping it before its end cancels it, so keep it or await it.
    """

    __slots__ = ("_convert", "_core", "_value")

    def __init__(self, core: _core.Operation[Any], convert: Callable[[Any], T] = lambda value: value) -> None:
        self._core = core
        self._convert = convert
        self._value: tuple[T] | None = None

    def done(self) -> bool:
        """Whether it has ended."""
        return self._core.done()

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for its end. False if `timeout` seconds pass first: it then goes on."""
        if timeout is not None and math.isnan(timeout):
            raise ValueError("a timeout must be a number of seconds, not nan")
        return self._core.wait(timeout)

    def result(self) -> T:
        """Waits, and returns its value or raises its error."""
        value = self._core.result()
        if self._value is None:
            self._value = (self._convert(value),)
        return self._value[0]

    def cancel(self) -> None:
        """Asks it to stop, and does not wait. It may still succeed."""
        self._core.cancel()

    def __await__(self) -> Generator[Any, None, T]:
        """If the awaiting task is cancelled, this is too, and the await ends once the buffers are safe.

        Should it succeed at that moment, `result` still gives its value.
        """
        import asyncio  # It takes longer to import than all the rest.

        loop = asyncio.get_running_loop()
        cancellation = None
        while not self.done():
            if loop not in _callbacks_of:
                callbacks = _callbacks_of[loop] = Callbacks()
                loop.add_reader(callbacks.fileno(), callbacks.dispatch)
            ended = asyncio.Event()
            _callbacks_of[loop].add(self._core, ended.set)
            try:
                yield from ended.wait().__await__()
            except asyncio.CancelledError as error:
                cancellation = error
                self.cancel()
        if cancellation is not None:
            raise cancellation
        return self.result()


class Call(Generic[P, T]):
    """A function that blocks, and whose `start` does not."""

    def __init__(self, prepare: Callable[P, Operation[T]]) -> None:
        self.__wrapped__ = prepare
        self.__doc__ = prepare.__doc__

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        operation = self.__wrapped__(*args, **kwargs)
        return operation._convert(operation._core.run())

    def start(self, *args: P.args, **kwargs: P.kwargs) -> Operation[T]:
        operation = self.__wrapped__(*args, **kwargs)
        operation._core.start()
        return operation


class Method(Generic[S, P, T]):
    """A `Call` that is a method."""

    def __init__(self, prepare: Callable[Concatenate[S, P], Operation[T]]) -> None:
        self.__wrapped__ = prepare
        self.__doc__ = prepare.__doc__

    def __get__(self, instance: S | None, owner: type[S]) -> Call[P, T]:
        prepare: Callable[..., Operation[T]] = self.__wrapped__
        return Call(prepare if instance is None else MethodType(prepare, instance))
