"""Channels used from plain threads, on a shared context."""

from typing import Any

from harness import Measure, Row, Target, Trial, ours
from peers import sockets


def run(trial: Trial, way: str, pin: bool) -> Any:
    caller, listener = ours.workload(trial, way, trial.seconds, pin=pin, program="progress")
    report = caller.json(trial.seconds + 60)
    listener.wait()
    return report


def round_trip(way: str) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        report = run(trial, way, pin=True)
        trial.bed.check_counters(report["count"] * 128)
        return {"p50 µs": report["p50_seconds"] * 1e6, "p99 µs": report["p99_seconds"] * 1e6}

    return measure


def overlap(trial: Trial) -> dict[str, float]:
    report = run(trial, "overlap", pin=False)
    trial.bed.check_counters(report["bytes"])
    return {"Gb/s": report["bytes"] * 8e-9 / report["seconds"]}


ROWS = [
    Row("progress/handle", "64 B round trip over TCP, with both ends on handles or in coroutines",
        cables=["open"], rounds=9, seconds=1,
        contenders={"handle": round_trip("handle"), "coroutine": round_trip("coroutine")},
        targets=[Target("handle", "p50 µs", "<=", 1.15, ["coroutine"])]),
    Row("progress/overlap", "96 MiB sends on 4 × 2 Gb/s, each while its caller computes for 100 ms",
        cables=["2gbit"] * 4, seconds=2, contenders={"usbrdma": overlap, "limit": sockets.limit},
        targets=[Target("usbrdma", "Gb/s", ">=", 0.9, ["limit"])]),
]
