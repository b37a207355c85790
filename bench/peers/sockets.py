"""Bare TCP sockets: the limit of a set of cables, and the least latency."""

import re
from collections.abc import Mapping

from harness import Failed, Measure, Trial

PORT = 5201


def limit(trial: Trial) -> dict[str, float]:
    """One independent iperf3 flow on each cable, all at the same time, after a second of warm-up."""
    iperf, bed = trial.need("iperf3"), trial.bed
    cables = range(len(bed.counters()))
    for cable in cables:
        bed.serve(1, PORT + cable, iperf, "--server", "--one-off", "--port", PORT + cable)
    flows = [
        bed.start(0, iperf, "--client", bed.address(1, cable), "--port", PORT + cable,
                  "--omit", 1, "--time", max(1, round(trial.seconds)), "--json")
        for cable in cables
    ]
    totals = [flow.json(trial.seconds + 30)["end"]["sum_received"] for flow in flows]
    bed.check_counters(sum(total["bytes"] for total in totals))
    return {"Gb/s": sum(total["bits_per_second"] for total in totals) / 1e9}


def latency(trial: Trial) -> dict[str, float]:
    """sockperf's 64-byte ping-pong, spinning on non-blocking sockets."""
    sockperf, bed = trial.need("sockperf"), trial.bed
    common = ["--tcp", "--nonblocked", "--ip", bed.address(1), "--port", PORT]
    bed.serve(1, PORT, sockperf, "server", *common, pin=True)
    output = bed.start(0, sockperf, "ping-pong", *common, "--msg-size", 64,
                       "--time", max(1, round(trial.seconds)), pin=True).wait(trial.seconds + 60)
    found = dict(re.findall(r"percentile (\d+)\.000 = +([\d.]+)", output))
    if "50" not in found:
        raise Failed(f"sockperf printed no median: {output[-500:]}")
    return {"p50 µs": float(found["50"]), "p99 µs": float(found["99"])}


def without_pacing(measure: Measure) -> Measure:
    """Our lanes leave BBR where it is the default, so each rival also gets a turn without it."""

    def on_reno(trial: Trial) -> Mapping[str, float]:
        for host in (0, 1):
            trial.bed.cables("exec", host, "sysctl", "-qw", "net.ipv4.tcp_congestion_control=reno")
        return measure(trial)

    return on_reno
