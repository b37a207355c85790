"""Model weights: pulling them into a cache, copying them to every rank, and reading parts of them."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from usbrdma import _core
from usbrdma.channel import DEFAULTS, Options, unsigned
from usbrdma.closing import Closable, still_open
from usbrdma.group import Group
from usbrdma.operation import Call, Method, Operation

if TYPE_CHECKING:
    from usbrdma._core import _Buffer as Buffer

__all__ = [
    "CacheEntry", "CachedModel", "Report", "ServedModel", "StoreEntry", "list_cache", "list_store", "open", "pull",
    "sync", "unpin",
]


class Report(NamedTuple):
    """What a transfer did. What was not received was here already."""

    path: Path
    files: int
    nbytes: int
    bytes_received: int
    bytes_sent: int
    seconds: float


class StoreEntry(NamedTuple):
    """A model that a store offers. `name` is what `pull` takes."""

    name: str
    files: int
    nbytes: int


class CacheEntry(NamedTuple):
    """A model in a cache. It is not `whole` during a pull, after an interrupted one, or if its files have changed."""

    name: str
    files: int
    nbytes: int
    path: Path
    store: str
    pinned: bool
    whole: bool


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


def _patterns(exclude: str | Iterable[str]) -> list[str]:
    return [exclude] if isinstance(exclude, str) else list(exclude)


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
    exclude: str | Iterable[str] = (),
    options: Options = DEFAULTS,
) -> Operation[CachedModel]:
    """Brings the file or folder `name` from the `usbrdma serve` at `store` into the folder `cache`.

    Only missing chunks move. The least recently used models make room, within `cache_size` bytes.
    The cache remembers that size, and by default is the tool's. `rate_limit` is in bytes a second,
    and zero is no limit. `exclude` is a shell pattern, or several, for what to leave out.
    """
    size, limit = unsigned(cache_size, "cache_size"), unsigned(rate_limit, "rate_limit")
    work = _core.pull(store, name, cache, size, pin, verify, limit, _patterns(exclude), options._load())
    return Operation(work, CachedModel)


def unpin(name: str, *, cache: str | os.PathLike[str] = "", exclude: str | Iterable[str] = ()) -> None:
    """Lets the cache evict a model that was pulled with `pin`, and with these `exclude` patterns."""
    _core.unpin(cache, name, _patterns(exclude))


def list_cache(cache: str | os.PathLike[str] = "") -> list[CacheEntry]:
    """The models in the folder `cache`, sorted by name."""
    return [CacheEntry(str(row[0]), *row[1:]) for row in _core.list_cache(cache)]


@Call
def list_store(store: str, options: Options = DEFAULTS) -> Operation[list[StoreEntry]]:
    """The models at the `usbrdma serve` at `store`, sorted by name."""
    work = _core.list_store(store, options._load())
    return Operation(work, lambda rows: [StoreEntry(str(row[0]), *row[1:]) for row in rows])


@Call
def sync(
    group: Group,
    path: str | os.PathLike[str],
    *,
    rate_limit: int = 0,
    exclude: str | Iterable[str] = (),
    follow_links: bool = False,
) -> Operation[Report]:
    """A collective that makes rank 0's file or folder appear at every other rank's `path`.

    `ORG/NAME` on every rank copies that model from one Hugging Face cache to the others. Only
    rank 0's `exclude` counts. `follow_links` accepts links that lead out of this rank's folder.
    """
    limit = unsigned(rate_limit, "rate_limit")
    return Operation(_core.sync(group._core, path, limit, _patterns(exclude), follow_links), Report._make)


@Call
def open(store: str, name: str, options: Options = DEFAULTS) -> Operation[ServedModel]:
    """Opens the file or folder `name` at the `usbrdma serve` at `store`."""
    return Operation(_core.open(store, name, options._load()), ServedModel)
