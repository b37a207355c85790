"""Linux's multipath TCP, tuned: a subflow on each cable, and 64 MiB socket buffers."""

import sys
from pathlib import Path

from harness import Bed, Skipped, Trial
from harness.stream import Stream

PORT = 5301
BUFFER = 64 << 20


def tune(bed: Bed) -> None:
    if not Path("/proc/sys/net/mptcp/enabled").exists():
        raise Skipped("this kernel has no MPTCP")
    for host in (0, 1):
        bed.cables("exec", host, "sysctl", "-w", "net.mptcp.enabled=1",
                   f"net.ipv4.tcp_rmem=4096 131072 {BUFFER}", f"net.ipv4.tcp_wmem=4096 16384 {BUFFER}")
        bed.cables("exec", host, "ip", "mptcp", "limits", "set", "subflows", 8, "add_addr_accepted", 8)
    for cable in range(1, len(bed.rates)):
        bed.cables("exec", 1, "ip", "mptcp", "endpoint", "add", bed.address(1, cable),
                   "dev", f"cable{cable}", "signal")


def stream(trial: Trial, seconds: float) -> Stream:
    bed = trial.bed
    tune(bed)
    program = [sys.executable, Path(__file__).with_name("mptcp_stream.py")]
    receiver = bed.serve(1, PORT, *program, "receive", PORT)
    return Stream(bed, bed.start(0, *program, "send", bed.address(1), PORT, seconds), receiver)


def bulk(trial: Trial) -> dict[str, float]:
    """Leaves out the first second, in which subflows join and buffers grow."""
    flow = stream(trial, trial.seconds + 1)
    deliveries = flow.finish(trial.seconds + 60)
    return {"Gb/s": deliveries.gigabits(deliveries.start + 1, deliveries.start + 1 + trial.seconds)}
