"""What a slow lane beside fast cables does to messages that someone is waiting for."""

import os
import time
from collections.abc import Callable

from harness import Failed, Measure, Row, Skipped, Target, Trial, ours

FAST = ["10gbit"] * 2
PAUSE_MICROSECONDS = 5000
METRICS = ("p50 µs", "p99 µs")


def add_lan(trial: Trial) -> None:
    trial.bed.cables("add", len(FAST), 0, 1, "1gbit/8kb")
    for host in (0, 1):
        trial.bed.cables("mtu", len(FAST), host, 1500)


def add_wifi(trial: Trial) -> None:
    """50 Mb/s, 3 to 7 ms each way, and a buffer of 300 ms."""
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        raise Skipped("/dev/net/tun cannot be opened")
    bed = trial.bed
    line = bed.start(0, trial.program("delay_line"), "wifi0", "wifi1", 3000, 7000)
    deadline = time.monotonic() + 30
    while "wifi1" not in bed.cables("exec", 0, "ip", "link"):
        if not line.running:
            line.wait()
        if time.monotonic() > deadline:
            raise Failed("delay_line made no interfaces")
        time.sleep(0.02)
    bed.cables("exec", 0, "ip", "link", "set", "wifi1", "netns", bed.namespace(1))
    for host in (0, 1):
        name = f"wifi{host}"
        bed.cables("exec", host, "ip", "address", "add", f"{bed.address(host, 200)}/24", "dev", name)
        bed.cables("exec", host, "ip", "link", "set", name, "up")
        bed.cables("exec", host, "tc", "qdisc", "add", "dev", name, "root",
                   "tbf", "rate", "50mbit", "burst", "16kb", "latency", "300ms")


def answers(size: int, add_lane: Callable[[Trial], None] | None = None) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        if add_lane:
            add_lane(trial)
        caller, listener = ours.workload(trial, "answers", trial.seconds, [size, PAUSE_MICROSECONDS], pin=True)
        report = caller.json(trial.seconds + 60)
        listener.wait()
        trial.bed.check_counters(report["bytes"], every_cable=False)
        if report["lanes"] != len(FAST) + (add_lane is not None):
            raise Failed(f"the channel had {report['lanes']} lanes")
        return {"p50 µs": report["p50_seconds"] * 1e6, "p99 µs": report["p99_seconds"] * 1e6}

    return measure


def row(name: str, size: int) -> Row:
    added = {"with-lan": add_lan, "with-wifi": add_wifi}
    return Row(
        f"slow-lane/{name}", f"Answers of {size:,} B, 5 ms apart, on 2 × 10 Gb/s and a slow lane",
        cables=FAST, seconds=5,
        contenders={"cables": answers(size), **{key: answers(size, add) for key, add in added.items()}},
        targets=[Target(key, metric, "<=", 1.1, ["cables"]) for key in added for metric in METRICS])


ROWS = [row("128k", 128 << 10), row("608k", 608_000)]
