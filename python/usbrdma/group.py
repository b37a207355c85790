"""Groups: the ranks of a job, their collectives, and the channels between them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Concatenate

from usbrdma import _core
from usbrdma._core import Reduce
from usbrdma.channel import ALL_BITS, DEFAULTS, Channel, Message, Options, unsigned
from usbrdma.closing import Closable, still_open
from usbrdma.operation import Call, Method, Operation, P, T, milliseconds

if TYPE_CHECKING:
    from usbrdma._core import _Blocks as Blocks
    from usbrdma._core import _Buffer as Buffer


def _collective(prepare: Callable[Concatenate[Group, P], Operation[T]]) -> Method[Group, P, T]:
    @functools.wraps(prepare)
    def prepare_or_decline(group: Group, /, *args: P.args, **kwargs: P.kwargs) -> Operation[T]:
        try:
            return prepare(group, *args, **kwargs)
        except Exception:
            group._decline()
            raise

    return Method(prepare_or_decline)


class Group(Closable):
    """The ranks of a job, from `join`. All call the same collectives in the same order.

    Where a buffer has a block for each rank, it may be a list of buffers, whose lengths may differ.
    If ranks disagree on a call, it raises on each, and changes nothing. A lost rank, a timeout or a
    cancellation fails the group on all ranks.
    """

    def __init__(self, core: _core.Group) -> None:
        self._core = core
        self.rank = core.rank()
        self.size = core.size()
        self._declined: list[_core.Operation[None]] = []

    def peer(self, rank: int) -> Channel:
        """The channel to another rank. It stays the group's."""
        return Channel(self._core.peer(rank), is_owned=False)

    @Method
    def recv_any(self, into: Buffer, tag: int = 0, mask: int = ALL_BITS) -> Operation[Message]:
        """Receives a message that any rank has sent on its `peer` channel."""
        return Operation(self._core.recv_any(into, unsigned(tag), unsigned(mask, "a mask")), Message._make)

    @Method
    def barrier(self) -> Operation[None]:
        """Ends when every rank has called it."""
        return Operation(self._core.barrier())

    @_collective
    def all_reduce(self, data: Buffer, op: Reduce = Reduce.SUM) -> Operation[None]:
        """Replaces `data` with the reduction over all ranks. All get the same bits."""
        return Operation(self._core.all_reduce(data, op))

    @_collective
    def reduce(self, data: Buffer, op: Reduce = Reduce.SUM, root: int = 0) -> Operation[None]:
        """Replaces the `data` of `root` with the reduction over all ranks."""
        return Operation(self._core.reduce(data, op, root))

    @_collective
    def reduce_scatter(self, data: Blocks, out: Buffer, op: Reduce = Reduce.SUM) -> Operation[None]:
        """Puts this rank's block of the reduction of `data` in `out`."""
        return Operation(self._core.reduce_scatter(data, out, op))

    @_collective
    def broadcast(self, data: Buffer, root: int = 0) -> Operation[None]:
        """Copies the `data` of `root` into that of every other rank."""
        return Operation(self._core.broadcast(data, root))

    @_collective
    def all_gather(self, data: Buffer, out: Blocks) -> Operation[None]:
        """Fills `out` with the `data` of every rank, in order."""
        return Operation(self._core.all_gather(data, out))

    @_collective
    def gather(self, data: Buffer, out: Blocks | None, root: int = 0) -> Operation[None]:
        """The same for the `out` of `root` alone. The others may give None."""
        return Operation(self._core.gather(data, out, root))

    @_collective
    def scatter(self, data: Blocks | None, out: Buffer, root: int = 0) -> Operation[None]:
        """Fills each rank's `out` with its block of the `data` of `root`. The others may give None."""
        return Operation(self._core.scatter(data, out, root))

    @_collective
    def all_to_all(self, data: Blocks, out: Blocks) -> Operation[None]:
        """Block J of the `data` of rank I becomes block I of the `out` of rank J."""
        return Operation(self._core.all_to_all(data, out))

    @_collective
    def split(self, color: int) -> Operation[Group]:
        """A collective that gives each rank a group of those that chose the same `color`."""
        return Operation(self._core.split(color), Group)

    @Method
    def subgroup(self, members: Iterable[int], timeout: float | None = None) -> Operation[Group]:
        """A group of `members`, numbered in that order. Only they call it, all with the same list."""
        return Operation(self._core.subgroup(list(members), milliseconds(timeout)), Group)

    @Method
    def close(self) -> Operation[None]:
        """Cancels the pending collectives, and delivers what has been sent."""
        return Operation(self._prepare_close())

    def _decline(self) -> None:
        """Without this, the other ranks would pair their call with this rank's next one."""
        turn = self._core.decline()
        turn.start()
        self._declined = [*(each for each in self._declined if not each.done()), turn]

    def _prepare_close(self) -> _core.Operation[None]:
        still_open.discard(self)
        return self._core.close()


def joined(core: _core.Group) -> Group:
    """Closing a joined group also delivers the messages of those that were made from it."""
    group = Group(core)
    still_open.add(group)
    return group


@Call
def join(
    *,
    rank: int | None = None,
    size: int | None = None,
    coordinator: str = "",
    job: str = "",
    timeout: float | None = None,
    collective_timeout: float | None = None,
    options: Options = DEFAULTS,
) -> Operation[Group]:
    """Finds the other ranks of the job, and connects them. Times are in seconds.

    What is left unset comes from the USBRDMA_* variables, or from mpirun, srun, torchrun or
    mlx.launch. `coordinator` is a "HOST:PORT" of rank 0. With no launcher, the group has one rank.
    """
    timeouts = milliseconds(timeout), milliseconds(collective_timeout)
    return Operation(_core.join(rank, size, coordinator, job, *timeouts, options._load(), None), joined)
