"""UCX through ucx_perftest. Use a recent one: 1.13 reaches half of what 1.22 does on four cables."""

from collections.abc import Mapping
from dataclasses import dataclass

from harness import Failed, Measure, Trial

PORT = 13337


@dataclass(frozen=True)
class Figures:
    median_microseconds: float
    messages_per_second: float


def over_tcp(trial: Trial) -> dict[str, str]:
    cables = len(trial.bed.rates)
    return {
        "UCX_TLS": "tcp",
        "UCX_NET_DEVICES": ",".join(f"cable{cable}" for cable in range(cables)),
        "UCX_MAX_RNDV_RAILS": str(cables),
        "UCX_MAX_EAGER_RAILS": str(cables),
        "UCX_TCP_TX_SEG_SIZE": "256k",
        "UCX_TCP_RX_SEG_SIZE": "256k",
    }


def perftest(
    trial: Trial, test: str, size: int, count: int, env: Mapping[str, str], server_host: int = 1
) -> Figures:
    """Runs `count` iterations of `test`, from host 0, with a core for each side."""
    program, bed = trial.need("ucx_perftest"), trial.bed
    server = bed.serve(server_host, PORT, program, "-p", PORT, env=env, pin=server_host == 1)
    address = bed.address(1) if server_host == 1 else "127.0.0.1"
    output = bed.start(0, program, address, "-p", PORT, "-t", test, "-s", size, "-n", count,
                       "-w", max(10, count // 10), "-f", "-v", env=env, pin=True).wait(300)
    server.wait()
    rows = [line.split(",") for line in output.splitlines() if line.count(",") >= 7]
    if not rows:
        raise Failed(f"ucx_perftest printed no result: {output[-500:]}")
    if server_host == 1:
        bed.check_counters(size * count, every_cable=False)
    # The message rate is rounded to a whole number, so derive it from the MiB/s.
    return Figures(float(rows[-1][1]), float(rows[-1][5]) * 2**20 / size)


def gigabits(trial: Trial, size: int, expected: float) -> float:
    """ucx_perftest counts messages and not seconds, so it is told what Gb/s to expect."""
    count = max(20, int(trial.seconds * min(expected * 1e9 / 8 / size, 200_000)))
    return perftest(trial, "tag_bw", size, count, over_tcp(trial)).messages_per_second * size * 8e-9


def bulk(size: int, expected: float) -> Measure:
    return lambda trial: {"Gb/s": gigabits(trial, size, expected)}


def latency(size: int) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        count = int(trial.seconds / (14e-6 + size / 2e9))
        return {"p50 µs": perftest(trial, "tag_lat", size, count, over_tcp(trial)).median_microseconds}

    return measure


def message_rate(trial: Trial) -> dict[str, float]:
    figures = perftest(trial, "tag_bw", 64, int(trial.seconds * 200_000), over_tcp(trial))
    return {"million/s": figures.messages_per_second / 1e6}
