"""Latency and rate of small messages."""

from harness import Row, Target, Trial, ours
from peers import sockets, ucx, zeromq


def latency(trial: Trial) -> dict[str, float]:
    report = ours.tool_bench(trial, "--op", "pingpong", "--size", 64, pin=True)
    return {"p50 µs": report["p50_microseconds"], "p99 µs": report["p99_microseconds"]}


def message_rate(trial: Trial) -> dict[str, float]:
    report = ours.tool_bench(trial, "--op", "rate", "--size", 64, "--depth", 64, pin=True)
    return {"million/s": report["operations_per_second"] / 1e6}


def urgent(trial: Trial) -> dict[str, float]:
    caller, listener = ours.workload(trial, "urgent", trial.seconds)
    report = caller.json()
    listener.wait()
    trial.bed.check_counters(report["bulk_bytes"])
    return {
        "p50 ms": report["p50_seconds"] * 1e3,
        "p99 ms": report["p99_seconds"] * 1e3,
        "Gb/s": report["bulk_bytes"] * 8e-9 / report["seconds"],
    }


ROWS = [
    Row("small/latency", "64 B one way over TCP", cables=["open"],
        contenders={"usbrdma": latency, "ucx": ucx.latency(64), "socket": sockets.latency},
        targets=[Target("usbrdma", "p50 µs", "<=", 1, ["ucx"]),
                 Target("usbrdma", "p50 µs", "<=", 1.15, ["socket"])]),
    Row("small/rate", "64 B messages from 64 senders on one channel, over TCP", cables=["open"],
        contenders={"usbrdma": message_rate, "zeromq": zeromq.message_rate, "ucx": ucx.message_rate},
        targets=[Target("usbrdma", "million/s", ">=", 1, ["zeromq"]),
                 Target("usbrdma", "million/s", ">=", 10, ["ucx"])]),
    Row("small/urgent", "Urgent 16 KiB round trips while bulk fills 4 × 2 Gb/s",
        cables=["2gbit"] * 4, contenders={"usbrdma": urgent, "limit": sockets.limit},
        targets=[Target("usbrdma", "p99 ms", "<=", 2),
                 Target("usbrdma", "Gb/s", ">=", 0.9, ["limit"])]),
]
