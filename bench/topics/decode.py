"""All-reduce as a decode loop calls it: with computing in between, and ranks that arrive apart."""

import os
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness import Measure, Row, Target, Trial, ours
from harness.bed import Process
from peers import open_mpi, sockets

SIZES = {"8KiB": 8 << 10, "64KiB": 64 << 10, "512KiB": 512 << 10}


@dataclass(frozen=True)
class Load:
    size: int
    #: In microseconds. In each round one rank, drawn at random, computes for `lead` longer.
    compute: int
    lead: int


Launch = Callable[[Trial, Sequence[object]], Sequence[Process]]


def timed(load: Load, launch: Launch) -> Measure:
    """A round's time runs from the last rank's call until every rank has its result."""

    def measure(trial: Trial) -> dict[str, float]:
        rounds = int(trial.seconds * 1e6 / (load.compute + load.lead))
        with tempfile.TemporaryDirectory() as folder:
            for process in launch(trial, [load.size, load.compute, load.lead, rounds, folder]):
                process.wait()
            ranks = [list(map(int, path.read_text().split())) for path in Path(folder).iterdir()]
        last = [max(times) / 1e3 for times in zip(*ranks, strict=True)]
        warm = 2 * (rounds // 10)
        times = [end - call for call, end in zip(last[warm::2], last[warm + 1::2], strict=True)]
        return {"p50 µs": statistics.median(times),
                "p99 µs": statistics.quantiles(times, n=100)[-1],
                "rounds/s": 1e6 * (len(times) - 1) / (last[-1] - last[warm + 1])}

    return measure


def our_ranks(lanes: str, way: str = "awaited", size: int = 2) -> Launch:
    def launch(trial: Trial, arguments: Sequence[object]) -> list[Process]:
        program, cores = trial.program("decode"), sorted(os.sched_getaffinity(0))[:2]
        return [
            trial.bed.start(0, "taskset", "--cpu-list", cores[rank % len(cores)], program, way,
                            *arguments, env={**ours.place(rank, size), "USBRDMA_LANES": lanes})
            for rank in range(size)
        ]

    return launch


def mpi_ranks(lanes: str) -> Launch:
    return lambda trial, arguments: [open_mpi.start(trial, lanes, "mpi_decode", *arguments)]


def beside_mpi(lanes: str, name: str, load: Load) -> Row:
    rivals = {"open-mpi": timed(load, mpi_ranks(lanes))}
    if lanes == "tcp":
        rivals["open-mpi-reno"] = sockets.without_pacing(rivals["open-mpi"])
    return Row(f"decode/{lanes}-{name}-{load.lead}us",
               f"Two ranks reduce {name} over {lanes}, after {load.compute} µs of computing and "
               f"with a lead of {load.lead} µs", seconds=1,
               contenders={"usbrdma": timed(load, our_ranks(lanes)), **rivals},
               targets=[Target("usbrdma", "p50 µs", "<=", 0.9 if lanes == "tcp" else 0.6, list(rivals)),
                        Target("usbrdma", "p99 µs", "<=", 1, list(rivals))])


def triggered(lanes: str) -> Row:
    load = Load(SIZES["8KiB"], 300, 200)
    return Row(f"decode/{lanes}-triggered", f"Two ranks reduce 8 KiB over {lanes}, when a word says so",
               seconds=1,
               contenders={way: timed(load, our_ranks(lanes, way)) for way in ("triggered", "awaited")},
               targets=[Target("triggered", "p50 µs", "<=", 1.1, ["awaited"])])


def crowded(lanes: str) -> Row:
    load = Load(SIZES["8KiB"], 300, 200)
    return Row(f"decode/{lanes}-crowded", f"Four ranks on two cores reduce 8 KiB over {lanes}",
               seconds=1,
               contenders={way: timed(load, our_ranks(lanes, way, 4)) for way in ("awaited", "unadapted")},
               targets=[Target("awaited", "rounds/s", ">=", 1, ["unadapted"])])


def stalled(lanes: str) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        with tempfile.TemporaryDirectory() as folder:
            ranks = our_ranks(lanes, "stalled")(trial, [SIZES["8KiB"], 2000, 1000, 100, folder])
            shares = [rank.json() for rank in ranks]
        return {"% of a core": 100 * shares[0]}

    return measure


ROWS = [
    *(beside_mpi(lanes, name, Load(size, *pace))
      for lanes in ("tcp", "shm") for name, size in SIZES.items() for pace in [(300, 200), (2000, 1000)]),
    *map(triggered, ("tcp", "shm")),
    *map(crowded, ("tcp", "shm")),
    Row("decode/stalled", "A rank that has been decoding waits 5 s for the other", rounds=1,
        contenders={lanes: stalled(lanes) for lanes in ("tcp", "shm")},
        targets=[Target(lanes, "% of a core", "<=", 5) for lanes in ("tcp", "shm")]),
]
