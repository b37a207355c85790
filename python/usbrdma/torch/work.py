"""`Work`: PyTorch's handle to operations in flight."""

import atexit
import os
import select
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from usbrdma import _core
from usbrdma.errors import Code, Error
from usbrdma.operation import Callbacks
from usbrdma.torch.staging import Copies, copy_back

W = TypeVar("W", bound="Work")

_NETWORK_CODES = {Code.PEER_LOST, Code.CLOSED, Code.NO_LANE, Code.CONNECTION_REFUSED, Code.CONNECTION_RESET}


def translate(error: Error) -> Exception:
    """PyTorch's own type for `error`."""
    if error.code is Code.INVALID_ARGUMENT:
        return ValueError(f"usbrdma: {error}")
    return (dist.DistNetworkError if error.code in _NETWORK_CODES else dist.DistBackendError)(f"usbrdma: {error}")


class _Completer:
    """The thread that completes futures, in the order in which their operations end."""

    current: "_Completer | None" = None
    lock = threading.Lock()

    def __init__(self) -> None:
        self.callbacks = Callbacks()
        self._stop = os.eventfd(0)
        self.thread = threading.Thread(target=self._run, name="usbrdma futures", daemon=True)
        self.thread.start()

    @classmethod
    def get(cls) -> "_Completer":
        with cls.lock:
            cls.current = cls.current or cls()
            return cls.current

    @classmethod
    def forget(cls) -> None:
        cls.current = None
        cls.lock = threading.Lock()

    @classmethod
    def stop(cls) -> None:
        """The interpreter's exit would unwind the thread through PyTorch's C++ frames, which aborts."""
        if cls.current is not None:
            os.eventfd_write(cls.current._stop, 1)
            cls.current.thread.join(5)

    def can_call_later(self) -> bool:
        """A callback may wait for a future that it has asked for, and nothing else would complete it."""
        return self.thread.is_alive() and threading.current_thread() is not self.thread

    def _run(self) -> None:
        readable = select.poll()
        readable.register(self.callbacks.fileno(), select.POLLIN)
        readable.register(self._stop, select.POLLIN)
        while all(descriptor != self._stop for descriptor, _ in readable.poll()):
            self.callbacks.dispatch()


os.register_at_fork(after_in_child=_Completer.forget)
atexit.register(_Completer.stop)


class InFlight:
    """Keeps works until they have ended: a caller may drop one, and that would cancel its operations."""

    def __init__(self) -> None:
        self.works: set[Work] = set()
        self.staged: set[Work] = set()
        self._next_sweep = 0

    def add(self, work: W) -> W:
        if len(self.works) >= self._next_sweep:
            for each in list(self.works):
                each.is_completed()
            self._next_sweep = 2 * len(self.works) + 4
        work._keeper = self
        self.works.add(work)
        if work._copies:
            self.staged.add(work)
            _Completer.get().callbacks.add(work._operations[-1], work.is_completed)
        return work

    def copy_back(self) -> None:
        """Whoever has seen a later collective end may count on the results of the earlier ones."""
        for work in list(self.staged):
            work.is_completed()

    def remove(self, work: "Work") -> None:
        self.works.discard(work)
        self.staged.discard(work)


class Work(dist.Work):
    """`operations` are started here, and end in their order."""

    def __init__(
        self,
        operations: list[_core.Operation[Any]],
        outputs: list[Tensor],
        copies: Copies,
        describe_wait: Callable[[], str],
        limit: timedelta | None = None,
    ) -> None:
        """A wait that has no timeout of its own cancels the operations after `limit`."""
        super().__init__()
        self._operations = operations
        self._outputs = outputs
        self._copies = copies
        self._describe_wait = describe_wait
        self._limit = limit
        self._keeper: InFlight | None = None
        self._lock = threading.Lock()
        self._is_settled = False
        self._failure: Exception | None = None
        self._future: Future[list[Tensor]] | None = None
        for operation in operations:
            operation.start()

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = timeout or self._limit
        deadline = time.monotonic() + limit.total_seconds() if limit else None
        try:
            for operation in self._operations:
                if not operation.wait(deadline and deadline - time.monotonic()) and limit:
                    self._time_out(limit, cancels=not timeout)
        except KeyboardInterrupt:
            self.cancel()
            raise
        if failure := self._settle():
            raise failure
        if self._keeper and self._keeper.staged:
            self._keeper.copy_back()
        return True

    def is_completed(self) -> bool:
        if not all(operation.done() for operation in self._operations):
            return False
        self._settle()
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return self._failure if self.is_completed() else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def synchronize(self) -> None:
        self.wait()

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            ended: Future[None] = torch.futures.Future()
            # Only an exception from a callback makes a future fail for PyTorch's C++ code too.
            self._future = ended.then(lambda _: self.result())
            completer = _Completer.get()
            if self._operations and completer.can_call_later():
                completer.callbacks.add(self._operations[-1], lambda: ended.set_result(None))
            else:
                ended.set_result(None)
        return self._future

    def cancel(self) -> None:
        """Returns when the tensors are safe."""
        for operation in self._operations:
            operation.cancel()
        self.wait_for_end()

    def wait_for_end(self) -> None:
        for operation in self._operations:
            operation.wait(None)
        self._settle()

    @property
    def is_bounded(self) -> bool:
        """Whether it ends with no limit from here, as a collective does by the group's timeout."""
        return self._limit is None

    def _time_out(self, limit: timedelta, cancels: bool) -> None:
        failure = dist.DistBackendError(f"usbrdma: timed out after {limit.total_seconds():g} s {self._describe_wait()}")
        if not cancels:
            raise failure
        self.cancel()
        if self._failure:
            self._failure = failure

    def _settle(self) -> Exception | None:
        with self._lock:
            if not self._is_settled:
                try:
                    self._check([operation.result() for operation in self._operations])
                    if self._copies:
                        copy_back(self._copies)
                except Error as error:
                    self._failure = translate(error)
                    self._failure.__cause__ = error
                except RuntimeError as error:
                    self._failure = error
                self._is_settled = True
                if self._keeper:
                    self._keeper.remove(self)
        return self._failure

    def _check(self, results: list[Any]) -> None:
        pass


class Receive(Work):
    """The work of a receive, whose message must fill its tensor. `source` is None for any rank."""

    def __init__(
        self, operation: _core.Operation[Any], tensor: Tensor, copies: Copies, source: int | None, limit: timedelta
    ) -> None:
        sender = "any rank" if source is None else f"rank {source}"
        super().__init__([operation], [tensor], copies, lambda: f"waiting for a message from {sender}", limit)
        self._source = source

    def _source_rank(self) -> int:
        self.wait()
        assert self._source is not None
        return self._source

    source_rank = _source_rank

    def _check(self, results: list[Any]) -> None:
        nbytes, _, source = results[0]
        if self._source is None:
            self._source = source
        if nbytes != self._outputs[0].nbytes:
            raise dist.DistBackendError(
                f"usbrdma: rank {self._source} sent {nbytes} bytes for a tensor of {self._outputs[0].nbytes}"
            )


class Finished(dist.Work):
    """What a blocking call returns."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True
