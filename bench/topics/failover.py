"""What a stream loses when a cable fails, slows down or comes back."""

import math
import os
import time
from collections.abc import Callable

from harness import Bed, Measure, Plot, Row, Target, Trial, ours
from harness.stream import Deliveries, Stream
from peers import mptcp, sockets

EQUAL = ["2gbit"] * 4
SETTLE = 1.0
LONGEST_REJOIN = 3.0


def time_to_carry_data(bed: Bed, cable: int) -> float:
    """Plugs the cable, and waits until 1 MiB has crossed it."""
    before = bed.counters()[cable]
    start = time.monotonic()
    bed.cables("plug", cable)
    while time.monotonic() - start < LONGEST_REJOIN:
        if bed.counters()[cable] > before + (1 << 20):
            return time.monotonic() - start
        time.sleep(0.1)
    return math.inf


def through_a_fault(fault: str, start_stream: Callable[[Trial, float], Stream]) -> Measure:
    """Each round fails the next cable, for `trial.seconds`."""

    def measure(trial: Trial) -> dict[str, float]:
        bed, cable = trial.bed, trial.round % len(trial.bed.rates)
        stream = start_stream(trial, SETTLE + trial.seconds + LONGEST_REJOIN)
        stream.wait_until_flowing()
        time.sleep(SETTLE)
        failed = time.monotonic()
        if fault == "mute":
            # The receiver's end first. The other way round the sender would stop, with nothing lost.
            bed.cables("mute", cable, 1)
            bed.cables("mute", cable, 0)
        else:
            bed.cables(fault, cable)
        time.sleep(trial.seconds)
        plugged = time.monotonic()
        rejoin = time_to_carry_data(bed, cable)
        deliveries = stream.finish(every_cable=True)
        trial.series += deliveries.series(failed - SETTLE, plugged + LONGEST_REJOIN - 0.5, 0.05)
        return {
            "stall ms": deliveries.longest_stall(failed, plugged) * 1e3,
            "Gb/s on three cables": deliveries.gigabits((failed + plugged) / 2, plugged),
            "rejoin s": rejoin,
        }

    return measure


def limit_of_three(trial: Trial) -> dict[str, float]:
    trial.bed.cables("delete", 3)
    return {"Gb/s on three cables": sockets.limit(trial)["Gb/s"]}


def fault_row(fault: str, title: str) -> Row:
    return Row(
        f"failover/{fault}", title, cables=EQUAL, rounds=10, seconds=2,
        contenders={"usbrdma": through_a_fault(fault, ours.stream),
                    "mptcp": through_a_fault(fault, mptcp.stream), "limit": limit_of_three},
        targets=[Target("usbrdma", "stall ms", "<=", 50),
                 Target("usbrdma", "Gb/s on three cables", ">=", 0.9, ["limit"]),
                 Target("usbrdma", "rejoin s", "<=", 2)],
        plot=Plot(f"throughput-through-a-{fault}.svg", "seconds", "Gb/s"))


def time_to_reach(deliveries: Deliveries, gigabits: float, start: float, end: float) -> float:
    """How long after `start` the rate over a quarter of a second is at least `gigabits` for good."""
    points = deliveries.series(start, end, 0.25)
    if points[-1][1] < gigabits:
        return math.inf
    return max((at for at, rate in points if rate < gigabits), default=0)


def through_a_slowdown(trial: Trial) -> dict[str, float]:
    """Judged against the cables' set rates, which a little exceed what TCP can carry on them."""
    bed, cable = trial.bed, trial.round % len(trial.bed.rates)
    period = max(trial.seconds, 1.5)
    stream = ours.stream(trial, SETTLE + 2 * period + 1)
    stream.wait_until_flowing()
    time.sleep(SETTLE)
    changes = []
    for rate in ("200mbit", "2gbit"):
        changes.append(time.monotonic())
        bed.cables("rate", cable, rate)
        time.sleep(period)
    deliveries = stream.finish(every_cable=True)
    fell, rose = changes
    return {
        "s after the fall": time_to_reach(deliveries, 0.9 * 6.2, fell, fell + period),
        "s after the rise": time_to_reach(deliveries, 0.9 * 8, rose, rose + period),
    }


def beside_busy_cores(trial: Trial) -> dict[str, float]:
    for _ in range(2 * len(os.sched_getaffinity(0))):
        trial.bed.start(0, "sh", "-c", "while :; do :; done")
    report = ours.tool_bench(trial)
    return {
        "lanes failed": sum(lane["recoveries"] + (lane["state"] != "up") for lane in report["lanes"]),
        "Gb/s": report["bits_per_second"] / 1e9,
    }


ROWS = [
    fault_row("mute", "One of 4 × 2 Gb/s goes silent, then returns"),
    fault_row("pull", "One of 4 × 2 Gb/s is pulled, then plugged in"),
    Row("failover/slowdown", "One of 4 × 2 Gb/s slows tenfold, then recovers: time to 90%",
        cables=EQUAL, contenders={"usbrdma": through_a_slowdown},
        targets=[Target("usbrdma", "s after the fall", "<=", 1),
                 Target("usbrdma", "s after the rise", "<=", 1)]),
    Row("failover/busy", "Healthy lanes, with two busy processes for each core",
        cables=EQUAL, rounds=1, seconds=20, contenders={"usbrdma": beside_busy_cores},
        targets=[Target("usbrdma", "lanes failed", "<=", 0)]),
]
