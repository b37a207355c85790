"""A one-way stream from host 0 to host 1, and the record of what arrived when."""

import bisect
import itertools
import time
from collections.abc import Sequence

from .bed import Bed, Failed, Process


class Deliveries:
    """Pairs of a `time.monotonic()` and the bytes delivered, in order, by then."""

    def __init__(self, pairs: Sequence[Sequence[float]]) -> None:
        self._times = [pair[0] for pair in pairs]
        self._totals = [pair[1] for pair in pairs]
        self.start = self._times[0]
        self.total = self._totals[-1]

    def _total_at(self, moment: float) -> float:
        return self._totals[max(0, bisect.bisect_right(self._times, moment) - 1)]

    def gigabits(self, start: float, end: float) -> float:
        return (self._total_at(end) - self._total_at(start)) * 8e-9 / (end - start)

    def longest_stall(self, start: float, end: float) -> float:
        """The longest time without a delivery that overlaps the period."""
        gaps = itertools.pairwise([*self._times, max(end, self._times[-1])])
        return max(after - before for before, after in gaps if after >= start and before <= end)

    def series(self, start: float, end: float, step: float) -> list[tuple[float, float]]:
        """Gb/s in each `step`, against the time since `start`."""
        offsets = (index * step for index in range(int((end - start) / step)))
        return [(at + step, self.gigabits(start + at, start + at + step)) for at in offsets]


class Stream:
    """Two running programs. When the sender ends, the receiver prints its `deliveries` as JSON."""

    def __init__(self, bed: Bed, sender: Process, receiver: Process) -> None:
        self._bed, self._sender, self._receiver = bed, sender, receiver

    def wait_until_flowing(self) -> None:
        deadline = time.monotonic() + 30
        while sum(self._bed.counters()) < 1 << 20:
            if not self._sender.running:
                self._sender.wait()
            if time.monotonic() > deadline:
                raise Failed("the stream did not start")

    def finish(self, timeout: float = 60, every_cable: bool = False) -> Deliveries:
        self._sender.wait(timeout)
        deliveries = Deliveries(self._receiver.json(timeout)["deliveries"])
        self._bed.check_counters(deliveries.total, every_cable)
        return deliveries
