"""Runs usbrdma between the two hosts, with default settings."""

from collections.abc import Sequence
from typing import Any

from .bed import Process
from .rows import Measure
from .stream import Stream
from .trial import Trial

PORT = 7471


def place(rank: int, size: int, coordinator: str = "127.0.0.1") -> dict[str, str]:
    """The variables that make a process a rank of a group."""
    return {"USBRDMA_RANK": str(rank), "USBRDMA_SIZE": str(size),
            "USBRDMA_COORDINATOR": f"{coordinator}:{PORT}"}


def tool_bench(trial: Trial, *options: object, pin: bool = False, every_cable: bool = True) -> Any:
    """The report of `usbrdma bench` with these options, checked against the cables' counters."""
    bed, tool = trial.bed, trial.tool
    server = bed.serve(1, PORT, tool, "bench", "--listen", f"0.0.0.0:{PORT}", "--once", pin=pin)
    report = bed.start(0, tool, "bench", f"{bed.address(1)}:{PORT}", "--json", "--seconds",
                       trial.seconds, *options, pin=pin).json(trial.seconds + 120)
    server.wait()
    bed.check_counters(report["bytes"], every_cable)
    return report


def bulk(operation: str, *options: object, pin: bool = False) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        report = tool_bench(trial, "--op", operation, *options, pin=pin)
        return {"Gb/s": report["bits_per_second"] / 1e9}

    return measure


def under_exec(trial: Trial, port: int = PORT) -> list[object]:
    """The words to put before a program's own."""
    trial.build.target("apps/preload/libusbrdma-preload.so")
    return [trial.tool, "exec", "--no-key", "--ports", port, "--"]


def workload(
    trial: Trial, name: str, seconds: float, numbers: Sequence[int] = (), pin: bool = False,
    program: str = "workloads", prefix: Sequence[object] = (),
) -> tuple[Process, Process]:
    """Starts both sides of a workload in programs/, and returns the caller and the listener."""
    bed, path = trial.bed, trial.program(program)
    rest = [seconds, *numbers]
    listener = bed.serve(1, PORT, *prefix, path, name, "listen", f"0.0.0.0:{PORT}", *rest, pin=pin)
    caller = bed.start(0, *prefix, path, name, "call", f"{bed.address(1)}:{PORT}", *rest, pin=pin)
    return caller, listener


def stream(trial: Trial, seconds: float) -> Stream:
    return Stream(trial.bed, *workload(trial, "stream", seconds))
