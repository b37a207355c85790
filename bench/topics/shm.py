"""Two processes on one host, over shared memory."""

from harness import Row, Target, Trial
from peers import ucx

BULK = 4 * 2**20
UCX_SHARED_MEMORY = {"UCX_TLS": "sm,self"}


def latency(trial: Trial) -> dict[str, float]:
    report = trial.bed.start(0, trial.program("one_host"), "latency", 64, trial.seconds).json()
    return {"p50 µs": report["p50_microseconds"]}


def bandwidth(trial: Trial) -> dict[str, float]:
    report = trial.bed.start(0, trial.program("one_host"), "bandwidth", BULK, trial.seconds).json()
    return {"GB/s": report["bytes_per_second"] / 1e9}


def ucx_latency(trial: Trial) -> dict[str, float]:
    count = int(trial.seconds * 2_000_000)
    figures = ucx.perftest(trial, "tag_lat", 64, count, UCX_SHARED_MEMORY, server_host=0)
    return {"p50 µs": figures.median_microseconds}


def ucx_bandwidth(trial: Trial) -> dict[str, float]:
    count = int(trial.seconds * 2_500)
    figures = ucx.perftest(trial, "tag_bw", BULK, count, UCX_SHARED_MEMORY, server_host=0)
    return {"GB/s": figures.messages_per_second * BULK / 1e9}


ROWS = [
    Row("shm/latency", "64 B one way over shared memory", seconds=1,
        contenders={"usbrdma": latency, "ucx": ucx_latency},
        targets=[Target("usbrdma", "p50 µs", "<=", 1.4, ["ucx"])]),
    Row("shm/bulk", "4 MiB messages over shared memory", seconds=1,
        contenders={"usbrdma": bandwidth, "ucx": ucx_bandwidth},
        targets=[Target("usbrdma", "GB/s", ">=", 1, ["ucx"])]),
]
