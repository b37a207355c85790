"""Channels: tagged messages, and one-sided writes and reads, between two peers."""

from __future__ import annotations

import dataclasses
import enum
import os
from typing import TYPE_CHECKING, NamedTuple, Self

from usbrdma import _core
from usbrdma.closing import Closable, still_open
from usbrdma.errors import Code, Error
from usbrdma.operation import Call, Method, Operation, milliseconds

if TYPE_CHECKING:
    from usbrdma._core import _Buffer as Buffer

ALL_BITS = 2**64 - 1


def unsigned(value: int, name: str = "a tag") -> int:
    if not 0 <= value <= ALL_BITS:
        raise ValueError(f"{name} must be from 0 to 2**64 - 1, not {value}")
    return value


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The options of a channel. Each that is set wins over its variable. Times are in seconds."""

    id: str = ""
    """What the peer calls this side. The default is "HOSTNAME/PID"."""
    lanes: str = ""
    """What may carry data, as in USBRDMA_LANES."""
    peer_timeout: float | None = None
    """The silence after which the peer is lost, as USBRDMA_PEER_TIMEOUT_MS."""
    connect_timeout: float | None = None
    key_file: str | os.PathLike[str] | None = None
    """The shared key, as USBRDMA_KEY_FILE. The default is ~/.config/usbrdma/key, if that exists."""

    def _load(self) -> _core.Options:
        timeouts = milliseconds(self.peer_timeout), milliseconds(self.connect_timeout)
        return _core.Options(self.id, self.lanes, *timeouts, self.key_file)


DEFAULTS = Options()


class Message(NamedTuple):
    """What a receive or a probe has found."""

    nbytes: int
    tag: int
    source: int
    """The sender's rank for `Group.recv_any`, and otherwise -1."""


class Lane(NamedTuple):
    """One link of a channel, as this end sees it."""

    name: str
    peer_name: str
    state: str
    """One of up, spare and down."""
    rate: float
    """Bytes a second while it had bulk data to move."""
    round_trip: float
    bytes_sent: int
    bytes_received: int
    recoveries: int


class Access(enum.Flag):
    """What a peer may do with exposed memory."""

    READ = enum.auto()
    WRITE = enum.auto()


class Remote(NamedTuple):
    """Names bytes in a peer's memory."""

    address: int
    key: int
    nbytes: int

    def slice(self, offset: int, nbytes: int) -> Remote:
        """`nbytes` bytes from byte `offset`."""
        if not 0 <= offset <= offset + nbytes <= self.nbytes:
            raise Error(f"slice({offset}, {nbytes}) reaches beyond {self.nbytes} bytes", Code.OUT_OF_RANGE)
        return Remote(self.address + offset, self.key, nbytes)


class Grant:
    """A peer's right to some memory, which it keeps alive. Dropping it also revokes it."""

    def __init__(self, core: _core.Grant) -> None:
        self._core = core
        self.remote = Remote(*core.remote())
        """The name under which the peer reaches the memory. Send it with `send_remote`."""

    @Method
    def revoke(self) -> Operation[None]:
        """When this ends, the peer can no longer touch the memory."""
        return Operation(self._core.revoke())


class Channel(Closable):
    """A connection to one peer over all the links between the two, from `connect` or `accept`.

    A buffer is any contiguous object with the buffer protocol or DLPack, in the CPU's memory. Any
    number of operations may be in flight, from any threads. Dropping it without `close` resets it.
    """

    def __init__(self, core: _core.Channel, is_owned: bool = True) -> None:
        self._core = core
        self._is_owned = is_owned
        if is_owned:
            still_open.add(self)

    @property
    def peer_id(self) -> str:
        """The peer's `Options.id`."""
        return self._core.peer_id()

    @property
    def lanes(self) -> list[Lane]:
        """Every lane that has been up."""
        return [Lane(*fields) for fields in self._core.lanes()]

    @Method
    def send(self, data: Buffer, tag: int = 0) -> Operation[None]:
        """Sends one message, and ends when `data` may be reused. One of over 32 KiB waits for its receive."""
        return Operation(self._core.send(data, unsigned(tag)))

    @Method
    def recv(self, into: Buffer, tag: int = 0, mask: int = ALL_BITS) -> Operation[Message]:
        """Receives the next message whose tag equals `tag` in the bits of `mask`.

        A message that is too long, or of another element type, is dropped with an error. Bytes suit
        any type, on either side.
        """
        return Operation(self._core.recv(into, unsigned(tag), unsigned(mask, "a mask")), Message._make)

    @Method
    def probe(self, tag: int = 0, mask: int = ALL_BITS) -> Operation[Message]:
        """Waits as `recv` does, but the message stays."""
        return Operation(self._core.probe(unsigned(tag), unsigned(mask, "a mask")), Message._make)

    def expose(self, memory: Buffer, access: Access) -> Grant:
        """Lets the peer read or write `memory`."""
        if not access:
            raise ValueError("expose needs Access.READ, Access.WRITE or both")
        return Grant(self._core.expose(memory, Access.READ in access, Access.WRITE in access))

    @Method
    def send_remote(self, remote: Remote, tag: int = 0) -> Operation[None]:
        """Sends the name of exposed memory. In C++ it is a `remote<std::byte>`."""
        return Operation(self._core.send_remote(remote, unsigned(tag)))

    @Method
    def recv_remote(self, tag: int = 0) -> Operation[Remote]:
        """Receives what the peer gave to `send_remote`."""
        return Operation(self._core.recv_remote(unsigned(tag)), Remote._make)

    @Method
    def write(self, data: Buffer, target: Remote) -> Operation[None]:
        """Copies `data` to the start of `target`, and ends when it is in place there."""
        return Operation(self._core.write(data, target))

    @Method
    def read(self, into: Buffer, source: Remote) -> Operation[None]:
        """Fills `into` from the start of `source`."""
        return Operation(self._core.read(into, source))

    @Method
    def flush(self) -> Operation[None]:
        """Waits until the peer's side has every message whose send has ended."""
        return Operation(self._core.flush())

    @Method
    def close(self) -> Operation[None]:
        """Cancels what is pending, revokes the grants, and delivers what was sent."""
        return Operation(self._prepare_close())

    def _prepare_close(self) -> _core.Operation[None]:
        if not self._is_owned:
            raise Error("this channel belongs to a group: close that", Code.INVALID_ARGUMENT)
        still_open.discard(self)
        return self._core.close()


class Listener:
    """Takes channels from peers that connect. They live on without it."""

    def __init__(self, core: _core.Listener) -> None:
        self._core = core

    @property
    def addresses(self) -> list[str]:
        """Where it listens, with the ports that were chosen for port 0."""
        return self._core.addresses()

    @Method
    def accept(self) -> Operation[Channel]:
        """Waits for the next channel."""
        return Operation(self._core.accept(), Channel)

    def close(self) -> None:
        """Frees the port, and cancels a pending `accept`."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@Call
def connect(address: str, options: Options = DEFAULTS) -> Operation[Channel]:
    """Opens a channel to the listener at "HOST:PORT", and finds every lane between the two machines."""
    return Operation(_core.connect(address, options._load()), Channel)


def listen(address: str, options: Options = DEFAULTS) -> Listener:
    """Listens at "HOST:PORT". At 0.0.0.0 or [::] it offers peers every interface for lanes."""
    return Listener(_core.listen(address, options._load()))
