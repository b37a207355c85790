"""One way over TCP, at the sizes between the small rows and the bulk ones."""

from harness import Measure, Row, Target, Trial, ours
from peers import sockets, ucx

SIZES_IN_KIB = (1, 8, 32, 40, 64, 128, 256, 1024)


def posted_early(size: int) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        caller, listener = ours.workload(trial, "ping-pong", trial.seconds, [size], pin=True)
        report = caller.json()
        listener.wait()
        trial.bed.check_counters(report["bytes"])
        return {"p50 µs": report["p50_seconds"] * 1e6}

    return measure


def in_turn(size: int) -> Measure:
    """Each side awaits its send, and only then receives."""

    def measure(trial: Trial) -> dict[str, float]:
        report = ours.tool_bench(trial, "--op", "pingpong", "--size", size, pin=True)
        return {"p50 µs": report["p50_microseconds"]}

    return measure


ROWS = [
    Row(f"latency/{kib}KiB", f"{kib} KiB one way over TCP", cables=["open"], seconds=1,
        contenders={"usbrdma": posted_early(kib << 10), "in-turn": in_turn(kib << 10),
                    "ucx": ucx.latency(kib << 10),
                    "ucx-reno": sockets.without_pacing(ucx.latency(kib << 10))},
        targets=[Target("usbrdma", "p50 µs", "<=", 1, ["ucx", "ucx-reno"])])
    for kib in SIZES_IN_KIB
]
