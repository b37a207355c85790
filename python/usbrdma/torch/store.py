"""Joins a group through PyTorch's store.

A store may outlive a group, as torchrun's does, and PyTorch then gives the next group the same
prefix. So rank 0 draws a name for each attempt, and itself publishes the result of each round.
A rank can never complete a round with the keys of an attempt that is over.
"""

import os
import secrets
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from usbrdma import _core
from usbrdma.channel import DEFAULTS
from usbrdma.group import Group, joined
from usbrdma.operation import milliseconds

ATTEMPT_KEY = "usbrdma/attempt"


class JoinEnded(Exception):
    """The join has failed for a reason of its own."""


class Rounds:
    """All-gathers through a store. It polls, since a wait in the store ignores Ctrl-C."""

    def __init__(self, store: Store, rank: int, size: int, seconds: float, has_ended: Callable[[], bool]) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._has_ended = has_ended
        self._round = 0
        self._attempt = ""
        if rank == 0:
            self._attempt = secrets.token_hex(8)
            store.set(ATTEMPT_KEY, self._attempt)

    def all_gather(self, own: bytes) -> list[bytes]:
        if self._attempt:
            self._store.set(self._key(self._rank), own.hex())
        pause = 0.0005
        while not self._is_complete():
            if self._has_ended():
                raise JoinEnded
            if time.monotonic() > self._deadline:
                raise dist.DistStoreError(self._describe_timeout())
            if self._rank != 0 and self._round == 0:
                self._enter_latest_attempt(own)
            time.sleep(pause)
            pause = min(pause * 1.2, 0.05)
        if self._rank == 0:
            result = b" ".join(self._store.get(self._key(rank)) for rank in range(self._size))
            self._store.set(self._key("result"), result.decode())
        else:
            result = self._store.get(self._key("result"))
        self._round += 1
        return [bytes.fromhex(each) for each in result.decode().split(" ")]

    def _key(self, name: object) -> str:
        return f"usbrdma/{self._attempt}/{self._round}/{name}"

    def _is_complete(self) -> bool:
        if self._rank == 0:
            return self._store.check([self._key(rank) for rank in range(self._size)])
        return bool(self._attempt) and self._store.check([self._key("result")])

    def _enter_latest_attempt(self, own: bytes) -> None:
        latest = self._store.get(ATTEMPT_KEY).decode() if self._store.check([ATTEMPT_KEY]) else ""
        if latest == self._attempt:
            return
        if not any(self._store.check([f"usbrdma/{latest}/0/{name}"]) for name in (self._rank, "result")):
            self._attempt = latest
            self._store.set(self._key(self._rank), own.hex())

    def _describe_timeout(self) -> str:
        missing = [rank for rank in range(self._size) if self._attempt and not self._store.check([self._key(rank)])]
        who = ", ".join(f"rank {rank}" for rank in missing or [0])
        step = "arrive" if self._round == 0 else "finish connecting"
        return f"usbrdma: {who} of {self._size} did not {step} within {self._seconds:g} s"


def _address_of(store: Store) -> str:
    """An address that every rank reaches, which shows each its own routed address."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if not isinstance(store, TCPStore) or os.environ.get("USBRDMA_COORDINATOR"):
        return ""
    return f"[{store.host}]:{store.port}" if ":" in store.host else f"{store.host}:{store.port}"


def join_through(store: Store, rank: int, size: int, timeout: timedelta, collective_timeout: float | None) -> Group:
    seconds = timeout.total_seconds()
    # This side of the exchange can name the missing ranks, so its time is up first.
    limit = None if os.environ.get("USBRDMA_JOIN_TIMEOUT_MS") else milliseconds(seconds + 1)
    exchange = _core.Exchange()
    joining = _core.join(
        rank, size, _address_of(store), "", limit, milliseconds(collective_timeout), DEFAULTS._load(), exchange
    )
    joining.start()
    try:
        rounds = Rounds(store, rank, size, seconds, joining.done)
        while (own := exchange.next().run()) is not None:
            exchange.answer(rounds.all_gather(bytes(own)))
    except JoinEnded:
        pass  # The result says why.
    except BaseException:
        joining.cancel()
        raise
    group = joined(joining.run())
    group.barrier()  # The store may end with rank 0's group, so all must have read their last from it.
    return group
