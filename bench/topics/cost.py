"""What a channel costs in memory and CPU, and how its cost grows."""

from harness import Failed, Measure, Row, Target, Trial, ours

EQUAL = ["2gbit"] * 4


def memory(size: int) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        reports = [side.json() for side in ours.workload(trial, "memory", trial.seconds, [size])]
        trial.bed.check_counters(reports[0]["bytes"], every_cable=size >= 1 << 20)
        return {"MiB": max(report["own_bytes"] for report in reports) / 2**20}

    return measure


def idle(trial: Trial) -> dict[str, float]:
    reports = [side.json(trial.seconds + 60) for side in ours.workload(trial, "idle", trial.seconds)]
    if any(report["lanes"] != len(trial.bed.rates) for report in reports):
        raise Failed(f"the channel does not have a lane for each cable: {reports}")
    return {"% of a core": 100 * max(report["cpu_seconds"] for report in reports) / trial.seconds}


def round_trip(channels: int, posted: int) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        caller, listener = ours.workload(trial, "crowd", trial.seconds, [channels, posted], pin=True)
        report = caller.json(trial.seconds + 300)
        listener.wait()
        trial.bed.check_counters(report["round_trips"] * 128)
        return {"µs a round trip": report["seconds"] / report["round_trips"] * 1e6}

    return measure


MEMORY = {"64B": memory(64), "16KiB": memory(16 << 10), "1MiB": memory(1 << 20),
          "1GiB": memory(1 << 30)}

ROWS = [
    Row("cost/memory", "Peak memory of a four-lane channel and its context, by message size",
        cables=EQUAL, rounds=1, seconds=2, contenders=MEMORY,
        targets=[Target(name, "MiB", "<=", 16) for name in MEMORY]),
    Row("cost/idle", "CPU time of an idle four-lane channel", cables=EQUAL, rounds=3, seconds=5,
        contenders={"usbrdma": idle}, targets=[Target("usbrdma", "% of a core", "<=", 1)]),
    Row("cost/channels", "64 B round trips, taking turns over the channels of one context",
        cables=["open"], rounds=3,
        contenders={"10-channels": round_trip(10, 0), "1000-channels": round_trip(1000, 0),
                    "3000-channels": round_trip(3000, 0)},
        targets=[Target("1000-channels", "µs a round trip", "<=", 1.5, ["10-channels"]),
                 Target("3000-channels", "µs a round trip", "<=", 1.5, ["1000-channels"])]),
    Row("cost/tags", "64 B round trips, with other receives posted under different tags",
        cables=["open"], rounds=3,
        contenders={"10-posted": round_trip(1, 10), "100000-posted": round_trip(1, 100_000)},
        targets=[Target("100000-posted", "µs a round trip", "<=", 1.25, ["10-posted"])]),
]
