"""Many busy connections on one context: plain sockets beside Asio, and channels."""

import resource
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from harness import Failed, Measure, Row, Skipped, Target, Trial
from harness.ours import PORT

RATE = "thousand/s"
CALLS = "system calls a message"
EPOLL = {"USBRDMA_BACKEND": "epoll"}


def allow_many_descriptors() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def load(trial: Trial, server: Sequence[object], connections: int) -> Any:
    """Runs an echo server under echo_load, each on a core of its own, and returns the report."""
    allow_many_descriptors()
    bed, generator = trial.bed, trial.program("echo_load")
    serving = bed.serve(1, PORT, *server, PORT, connections, pin=True)
    report = bed.start(0, generator, bed.address(1), PORT, connections, trial.seconds, pin=True).json()
    serving.wait()
    bed.check_counters(report["all_echoes"] * 128)
    return report


def rate(program: str, connections: int) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        report = load(trial, [trial.program(program)], connections)
        return {RATE: report["echoes"] / report["seconds"] / 1e3,
                "% spare in the load": 100 * report["spare_seconds"] / report["seconds"]}

    return measure


def system_calls(program: str, connections: int) -> Measure:
    """All that the server makes in its life, as the kernel counts them. Counting slows them."""

    def measure(trial: Trial) -> dict[str, float]:
        with tempfile.NamedTemporaryFile("r") as counts:
            perf = [trial.need("perf"), "stat", "--event", "raw_syscalls:sys_enter",
                    "--field-separator", ",", "--output", counts.name]
            if subprocess.run([*perf, "true"], capture_output=True, check=False).returncode != 0:
                raise Skipped("perf may not count system calls: that needs root")
            report = load(trial, [*perf, trial.program(program)], connections)
            count = counts.read().splitlines()[-1].split(",")[0]
        if not count.isdigit():
            raise Failed(f"perf counted no system calls: {count}")
        return {CALLS: int(count) / report["all_echoes"]}

    return measure


def channels(count: int, env: Mapping[str, str] | None = None) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        allow_many_descriptors()
        bed, program = trial.bed, trial.program("busy_channels")
        rest = [count, trial.seconds]
        listener = bed.serve(1, PORT, program, "listen", f"0.0.0.0:{PORT}", *rest, pin=True, env=env)
        report = bed.start(0, program, "call", f"{bed.address(1)}:{PORT}", *rest, pin=True, env=env).json()
        listener.wait()
        bed.check_counters(report["round_trips"] * 128)
        return {RATE: report["round_trips"] / report["seconds"] / 1e3}

    return measure


def sockets_row(connections: int, least: float) -> Row:
    return Row(f"echo/{connections}", f"64 B echoes from one thread, on {connections} TCP connections",
               cables=["open"], rounds=9, seconds=0.5,
               contenders={"usbrdma": rate("echo_server", connections),
                           "asio": rate("asio_echo", connections)},
               targets=[Target("usbrdma", RATE, ">=", least, ["asio"])])


ROWS = [
    sockets_row(1, 1),
    sockets_row(100, 1),
    sockets_row(1000, 1.3),
    Row("echo/calls", "The server's system calls for an echo, on 1000 TCP connections",
        cables=["open"], rounds=3, seconds=3,
        contenders={"usbrdma": system_calls("echo_server", 1000), "asio": system_calls("asio_echo", 1000)},
        targets=[Target("usbrdma", CALLS, "<=", 0.2)]),
    Row("echo/channels", "64 B round trips on 100 channels at once, with batches and without",
        cables=["open"], seconds=1,
        contenders={"io_uring": channels(100), "epoll": channels(100, EPOLL)},
        targets=[Target("io_uring", RATE, ">=", 1, ["epoll"])]),
]
