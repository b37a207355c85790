"""All-reduce beside Open MPI and Gloo, on a ring of cables, and how long a group takes to form."""

import os
import tempfile
import time
from collections.abc import Sequence

from harness import Measure, Row, Target, Trial
from harness.bed import Process
from harness.ours import place
from peers import open_mpi, sockets

SIZES = {"16KiB": 16 << 10, "1MiB": 1 << 20, "64MiB": 64 << 20}


def microseconds(ranks: Sequence[Process]) -> dict[str, float]:
    report = ranks[0].json()
    for rank in ranks[1:]:
        rank.wait()
    return {"mean µs": report["mean_seconds"] * 1e6, "p50 µs": report["median_seconds"] * 1e6}


def ours(lanes: str, size: int) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        program, cores = trial.program("all_reduce"), sorted(os.sched_getaffinity(0))
        return microseconds([
            trial.bed.start(0, "taskset", "--cpu-list", cores[rank % len(cores)], program, size,
                            trial.seconds, env={**place(rank, 2), "USBRDMA_LANES": lanes})
            for rank in range(2)
        ])

    return measure


def mpi(lanes: str, size: int) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        return microseconds([open_mpi.start(trial, lanes, "mpi_all_reduce", size, trial.seconds)])

    return measure


def gloo(size: int) -> Measure:
    """Not pinned, because each rank has an I/O thread. It has only TCP, also within a machine."""

    def measure(trial: Trial) -> dict[str, float]:
        program = trial.program("gloo_all_reduce")
        with tempfile.TemporaryDirectory() as folder:
            return microseconds([trial.bed.start(0, program, rank, 2, folder, size, trial.seconds)
                                 for rank in range(2)])

    return measure


def ring(trial: Trial) -> dict[str, float]:
    """At best, each cable carries 3/4 of the data in each direction. Headers count against us."""
    bed, program, size = trial.bed, trial.program("all_reduce"), SIZES["64MiB"]
    bed.cables("ring", 4, "1gbit")
    ranks = [bed.start(rank, program, size, trial.seconds,
                       env=place(rank, 4, f"10.88.{max(rank - 1, 0)}.1")) for rank in range(4)]
    seconds = microseconds(ranks)["mean µs"] / 1e6
    bed.check_counters(ranks[0].json()["calls"] * size * 3)
    return {"ms": seconds * 1e3, "% of the line rate": 100 * 0.75 * size * 8e-9 / seconds}


def start_up(size: int) -> Measure:
    """From the start of the first process to the end of the last, with three tiny all-reduces."""

    def measure(trial: Trial) -> dict[str, float]:
        program = trial.program("all_reduce")
        start = time.monotonic()
        microseconds([trial.bed.start(0, program, 4, 0, env=place(rank, size)) for rank in range(size)])
        elapsed = (time.monotonic() - start) * 1e3
        return {"ms": elapsed, "ms a pair": elapsed / (size * (size - 1) / 2)}

    return measure


def two_ranks(lanes: str, title: str, name: str) -> Row:
    size = SIZES[name]
    rivals = {"open-mpi": mpi(lanes, size), "gloo": gloo(size)}
    if lanes == "tcp":
        rivals |= {f"{key}-reno": sockets.without_pacing(run) for key, run in rivals.items()}
    return Row(f"all-reduce/{lanes}-{name}", f"Two-rank all-reduce of {name} over {title}", seconds=1,
               contenders={"usbrdma": ours(lanes, size), **rivals},
               targets=[Target("usbrdma", "mean µs", "<=", 0.8, list(rivals))])


ROWS = [
    *(two_ranks(lanes, title, name)
      for lanes, title in [("tcp", "TCP on loopback"), ("shm", "shared memory")] for name in SIZES),
    Row("all-reduce/ring", "All-reduce of 64 MiB on a ring of four hosts and 1 Gb/s cables", rounds=3,
        contenders={"usbrdma": ring}, targets=[Target("usbrdma", "% of the line rate", ">=", 85)]),
    Row("cost/join", "A whole job that only forms a group, on one host", rounds=3,
        contenders={"4-ranks": start_up(4), "32-ranks": start_up(32)},
        targets=[Target("32-ranks", "ms a pair", "<=", 1, ["4-ranks"])]),
]
