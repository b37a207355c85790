"""Transfers between programs that compute between the passes of their loops."""

from harness import Measure, Row, Target, Trial, ours
from peers import sockets

COMPUTING_MS = 50


def writes(workload: str, computing: list[int]) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        caller, listener = ours.workload(trial, workload, 0, computing)
        report = caller.json()
        listener.wait()
        trial.bed.check_counters(report["bytes"], every_cable=workload == "absent-channel")
        return {"ms a write": report["mean_seconds"] * 1e3, "ms for the first": report["first_seconds"] * 1e3}

    return measure


def row(name: str, who: str, computing: list[int], cables: list[str]) -> Row:
    socket = writes("absent-socket", computing)
    return Row(
        f"absence/{name}", f"Writes of 8 MiB, with {COMPUTING_MS} ms between passes at {who}",
        cables=cables, rounds=3,
        contenders={"usbrdma": writes("absent-channel", computing), "socket": socket,
                    "socket-reno": sockets.without_pacing(socket)},
        targets=[Target("usbrdma", "ms a write", "<=", 2, ["socket", "socket-reno"])])


ROWS = [
    row("sender", "the sender", [COMPUTING_MS, 0], ["open"]),
    row("receiver", "the receiver", [0, COMPUTING_MS], ["open"]),
    row("both", "both ends", [COMPUTING_MS] * 2, ["open"]),
    row("cables", "both ends of 4 × 2 Gb/s, of which the socket has one", [COMPUTING_MS] * 2, ["2gbit"] * 4),
]
