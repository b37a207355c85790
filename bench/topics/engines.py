"""The ways into an inference engine: `exec`, the tunnel and the NCCL plugin."""

import re
import tempfile
from typing import Any

from harness import Failed, Measure, Row, Target, Trial, ours
from peers import sockets

CABLES = ["1gbit"] * 4
IPERF, SOCKPERF = 5201, 5202


def socket_round_trip(trial: Trial, address: str, *options: str) -> float:
    """The median, in µs, of sockperf's 64 bytes to a server that listens already."""
    output = trial.bed.start(
        0, trial.need("sockperf"), "ping-pong", "--tcp", "--ip", address, "--port", SOCKPERF,
        "--msg-size", 64, "--time", max(1, round(trial.seconds)), "--full-rtt", *options,
    ).wait(trial.seconds + 60)
    if not (median := re.search(r"percentile 50\.000 = +([\d.]+)", output)):
        raise Failed(f"sockperf printed no median: {output[-500:]}")
    return float(median[1])


def with_added_time(through: float, bare: float) -> dict[str, float]:
    return {"round trip µs": through, "bare socket µs": bare, "added µs": through - bare}


def open_tunnel(trial: Trial, port: int) -> None:
    """From `port` on the loopback of host 0 to the same on that of host 1."""
    bed, tool, local, meeting = trial.bed, trial.tool, f"127.0.0.1:{port}", port + 1000
    bed.serve(1, meeting, tool, "tunnel", "--serve", f"0.0.0.0:{meeting}", "--to", local, "--no-key")
    bed.serve(0, port, tool, "tunnel", "--listen", local, "--via", f"{bed.address(1)}:{meeting}")


def serve_sockperf(trial: Trial, *options: str) -> None:
    trial.bed.serve(1, SOCKPERF, trial.need("sockperf"), "server", "--tcp", "--port", SOCKPERF, *options)


def tunnel(trial: Trial) -> dict[str, float]:
    """The sockets block, as llama.cpp's do."""
    bed, iperf = trial.bed, trial.need("iperf3")
    open_tunnel(trial, IPERF)
    bed.serve(1, IPERF, iperf, "--server", "--one-off", "--port", IPERF)
    total = bed.start(0, iperf, "--client", "127.0.0.1", "--port", IPERF, "--json", "--time",
                      max(1, round(trial.seconds))).json(trial.seconds + 30)["end"]["sum_received"]
    bed.check_counters(total["bytes"])
    open_tunnel(trial, SOCKPERF)
    serve_sockperf(trial)
    times = socket_round_trip(trial, "127.0.0.1"), socket_round_trip(trial, bed.address(1))
    return {"Gb/s": total["bits_per_second"] / 1e9, **with_added_time(*times)}


def stream_under_exec(trial: Trial) -> dict[str, float]:
    """As each of the limit's flows, after a second of warm-up."""
    bed, iperf = trial.bed, [*ours.under_exec(trial, IPERF), trial.need("iperf3"), "--port", IPERF]
    bed.serve(1, IPERF, *iperf, "--server", "--one-off")
    total = bed.start(0, *iperf, "--client", bed.address(1), "--json", "--omit", 1, "--time",
                      max(1, round(trial.seconds))).json(trial.seconds + 30)["end"]["sum_received"]
    bed.check_counters(total["bytes"])
    return {"Gb/s": total["bits_per_second"] / 1e9}


def drive_plugin(trial: Trial, work: str) -> Any:
    program = trial.program("nccl_host")
    library = trial.build.target("apps/nccl_plugin/libnccl-net-usbrdma.so")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [trial.bed.start(rank, program, library, work, trial.seconds, rank, folder) for rank in (0, 1)]
        report = ranks[0].json(trial.seconds + 60)
        ranks[1].wait()
    return report


def plugin(trial: Trial) -> dict[str, float]:
    """The bare socket spins, as NCCL's proxy does."""
    stream = drive_plugin(trial, "stream")
    trial.bed.check_counters(stream["bytes"])
    round_trip = drive_plugin(trial, "pingpong")["p50_seconds"] * 1e6
    serve_sockperf(trial, "--nonblocked")
    bare = socket_round_trip(trial, trial.bed.address(1), "--nonblocked")
    return {"Gb/s": stream["bytes"] * 8e-9 / stream["seconds"], **with_added_time(round_trip, bare)}


DECODE_SIZES = {"64 B": 64, "16 KiB": 16 << 10, "128 KiB": 128 << 10}


def decode_round_trips(through_plugin: bool) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        program, times = trial.program("nccl_host"), {}
        way = trial.build.target("apps/nccl_plugin/libnccl-net-usbrdma.so") if through_plugin else trial.bed.address(1)
        for name, size in DECODE_SIZES.items():
            with tempfile.TemporaryDirectory() as folder:
                ranks = [trial.bed.start(rank, program, way, size, trial.seconds, rank, folder, pin=True,
                                         env={"USBRDMA_LANES": "tcp"}) for rank in (0, 1)]
                times[f"{name} µs"] = ranks[0].json()["p50_seconds"] * 1e6
                ranks[1].wait()
        return times

    return measure


ROWS = [
    Row("engines/exec", "One iperf3 stream under `exec` on 4 × 2 Gb/s", cables=["2gbit"] * 4,
        contenders={"exec": stream_under_exec, "limit": sockets.limit,
                    "limit-reno": sockets.without_pacing(sockets.limit)},
        targets=[Target("exec", "Gb/s", ">=", 0.95, ["limit", "limit-reno"])]),
    Row("engines/plugin-decode", "Round trips 300 µs apart through the NCCL plugin, on one open cable",
        cables=["open"], seconds=0.5,
        contenders={"plugin": decode_round_trips(True), "socket": decode_round_trips(False)},
        targets=[Target("plugin", f"{name} µs", "<=", 1.25, ["socket"]) for name in DECODE_SIZES]),
    Row("engines/tunnel", "One iperf3 stream, and 64 B round trips, through the tunnel on 4 × 1 Gb/s",
        cables=CABLES, contenders={"tunnel": tunnel, "limit": sockets.limit},
        targets=[Target("tunnel", "Gb/s", ">=", 0.9, ["limit"])]),
    Row("engines/plugin", "8 × 512 KiB in flight, and 64 B round trips, through the NCCL plugin on 4 × 1 Gb/s",
        cables=CABLES, contenders={"plugin": plugin, "limit": sockets.limit},
        targets=[Target("plugin", "Gb/s", ">=", 0.9, ["limit"])]),
]
