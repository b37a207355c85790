"""Scattered memory: the blocks of a paged cache, written to shuffled blocks of the peer's."""

from typing import Any

from harness import Measure, Row, Target, Trial, ours
from peers import sockets

EQUAL = ["2gbit"] * 4
CACHE = 64 << 20
BLOCK = 4 << 10


def run(trial: Trial, measurement: str, form: str, size: int = CACHE, block: int = BLOCK) -> Any:
    bed, program = trial.bed, trial.program("extents")
    rest = [measurement, form, size, block, trial.seconds]
    listener = bed.serve(1, ours.PORT, program, "listen", f"0.0.0.0:{ours.PORT}", *rest, pin=True)
    report = bed.start(0, program, "call", f"{bed.address(1)}:{ours.PORT}", *rest, pin=True).json()
    listener.wait()
    bed.check_counters(report["bytes"])
    return report


def gigabits(report: Any) -> dict[str, float]:
    return {"Gb/s": 8 * report["bytes"] / report["seconds"] / 1e9}


def throughput(form: str) -> Measure:
    return lambda trial: gigabits(run(trial, "throughput", form))


def writev(trial: Trial) -> dict[str, float]:
    bed, program = trial.bed, trial.program("writev_blocks")
    rest = [bed.address(1), sockets.PORT, CACHE, BLOCK, trial.seconds]
    listener = bed.serve(1, sockets.PORT, program, "listen", *rest, pin=True)
    report = bed.start(0, program, "call", *rest, pin=True).json()
    listener.wait()
    bed.check_counters(report["bytes"])
    return gigabits(report)


def request_beside(form: str) -> Measure:
    return lambda trial: {"ms": run(trial, "beside", form, 256 << 20, 16 << 10)["seconds"] * 1e3}


def cancellation(form: str) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        report = run(trial, "cancel", form)
        return {"ms": report["seconds"] * 1e3, "allocations": report["allocations"]}

    return measure


ROWS = [
    Row("extents/equal", "64 MiB as scattered 4 KiB extents on 4 × 2 Gb/s", cables=EQUAL,
        rounds=3, seconds=1,
        contenders={form: throughput(form) for form in ("extents", "separate-writes", "one-write")},
        targets=[Target("extents", "Gb/s", ">=", 0.9, ["one-write"]),
                 Target("separate-writes", "Gb/s", ">=", 0.7, ["one-write"])]),
    Row("extents/open", "64 MiB as scattered 4 KiB extents on one open cable", cables=["open"],
        seconds=1,
        contenders={"extents": throughput("extents"), "one-write": throughput("one-write"),
                    "writev": writev, "writev-reno": sockets.without_pacing(writev)},
        targets=[Target("extents", "Gb/s", ">=", 1, ["writev", "writev-reno"])]),
    Row("extents/beside", "A 1 MiB write that starts behind 256 MiB of 16 KiB extents, on 4 × 2 Gb/s",
        cables=EQUAL, rounds=3, seconds=1.5,
        contenders={form: request_beside(form) for form in ("extents", "one-write")},
        targets=[Target("extents", "ms", "<=", 2, ["one-write"])]),
    Row("extents/cancel", "Cancelling a write of 16,384 extents on 4 × 2 Gb/s", cables=EQUAL,
        rounds=3, seconds=1,
        contenders={form: cancellation(form) for form in ("extents", "one-write")},
        targets=[Target("extents", "ms", "<=", 2, ["one-write"]),
                 Target("extents", "allocations", "<=", 1, ["one-write"])]),
]
