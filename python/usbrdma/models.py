"""Model weights: pulling them into a cache, copying them to every rank, and reading parts of them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from usbrdma import _core
from usbrdma.channel import DEFAULTS, Options, unsigned
from usbrdma.closing import Closable, still_open
from usbrdma.group import Group
from usbrdma.operation import Call, Method, Operation

if TYPE_CHECKING:
    from usbrdma._core import _Buffer as Buffer

__all__ = ["CachedModel", "Report", "ServedModel", "open", "pull", "sync"]


class Report(NamedTuple):
    """What a transfer did. What was not received was here already."""

    path: Path
    files: int
    nbytes: int
    bytes_received: int
    bytes_sent: int
    seconds: float


class CachedModel:
    """A model in the local cache. No process evicts it while this object lives. It serves as a path."""

    def __init__(self, core: _core.CachedModel) -> None:
        self._core = core
        self.report = Report(*core.report())
        self.path = self.report.path
        self.outcome = ("hit", "fetched", "offline")[core.outcome()]
        """Offline means that the store cannot be reached, and the copy may be out of date."""

    def __fspath__(self) -> str:
        return os.fspath(self.path)


class ServedModel(Closable):
    """A model at a store, of which any part can be read with no local copy."""

    def __init__(self, core: _core.ServedModel) -> None:
        self._core = core
        self.files = {str(name): size for name, size in core.files()}
        """The size of each file, by its name in the model's folder."""
        still_open.add(self)

    @Method
    def read(self, file: str, offset: int, into: Buffer) -> Operation[None]:
        """Fills `into` from byte `offset` of a file, and checks it against the store's hashes."""
        return Operation(self._core.read(file, unsigned(offset, "an offset"), into))

    @Method
    def close(self) -> Operation[None]:
        """Closes the connection to the store."""
        return Operation(self._prepare_close())

    def _prepare_close(self) -> _core.Operation[None]:
        still_open.discard(self)
        return self._core.close()


@Call
def pull(
    store: str,
    name: str,
    *,
    cache: str | os.PathLike[str] = "",
    cache_size: int = 0,
    pin: bool = False,
    verify: bool = False,
    rate_limit: int = 0,
    options: Options = DEFAULTS,
) -> Operation[CachedModel]:
    """Brings the file or folder `name` from the `usbrdma serve` at `store` into the folder `cache`.

    Only missing chunks move. The least recently used models make room, within `cache_size` bytes.
    The cache remembers that size, and by default is the tool's. `rate_limit` is in bytes a second,
    and zero is no limit.
    """
    size, limit = unsigned(cache_size, "cache_size"), unsigned(rate_limit, "rate_limit")
    return Operation(_core.pull(store, name, cache, size, pin, verify, limit, options._load()), CachedModel)


@Call
def sync(group: Group, path: str | os.PathLike[str], *, rate_limit: int = 0) -> Operation[Report]:
    """A collective that makes rank 0's file or folder appear at every other rank's `path`.

    `ORG/NAME` on every rank copies that model from one Hugging Face cache to the others.
    """
    return Operation(_core.sync(group._core, path, unsigned(rate_limit, "rate_limit")), Report._make)


@Call
def open(store: str, name: str, options: Options = DEFAULTS) -> Operation[ServedModel]:
    """Opens the file or folder `name` at the `usbrdma serve` at `store`."""
    return Operation(_core.open(store, name, options._load()), ServedModel)
