"""Throughput of a stream of messages."""

from harness import Plot, Row, Target, Trial, ours
from peers import mptcp, sockets, ucx

SIZE = 4 << 20
DEPTH = 4
MEDIUM = 16 << 10
OPERATIONS = ("send", "write", "read")
OURS = {operation: ours.bulk(operation, "--size", SIZE) for operation in OPERATIONS}

SIZES = [1 << shift for shift in range(6, 25, 2)]
EQUAL = ["2gbit"] * 4
UNEQUAL = ["4gbit", "2gbit", "1gbit", "500mbit"]


def of_the_limit(share: float) -> list[Target]:
    return [Target(operation, "Gb/s", ">=", share, ["limit"]) for operation in OPERATIONS]


def ahead_of(*rivals: str) -> list[Target]:
    return [Target("send", "Gb/s", ">=", 1, [rival]) for rival in rivals]


def as_ucx_sends(trial: Trial) -> dict[str, float]:
    """Like ucx_perftest: one buffer on each side for all the messages in flight, and no checks of them."""
    caller, listener = ours.workload(trial, "one-buffer", trial.seconds, [SIZE, DEPTH], pin=True)
    report = caller.json(trial.seconds + 60)
    listener.wait()
    trial.bed.check_counters(report["bytes"])
    return {"Gb/s": report["bytes"] * 8e-9 / report["seconds"]}


def cpu_bound(name: str, title: str, cables: list[str], targets: list[Target]) -> Row:
    """Each side gets a core, as UCX's do. "send" cycles through four buffers, and checks each message."""
    rivals = {"limit": sockets.limit, "ucx": ucx.bulk(SIZE, 30)}
    return Row(
        name, title, cables=cables,
        contenders={"send": ours.bulk("send", "--size", SIZE, pin=True),
                    "one-buffer": as_ucx_sends,
                    **rivals,
                    **{f"{key}-reno": sockets.without_pacing(run) for key, run in rivals.items()}},
        targets=[*targets, Target("one-buffer", "Gb/s", ">=", 1, ["ucx", "ucx-reno"])])


def one_at_a_time(trial: Trial, every_cable: bool = True) -> dict[str, float]:
    report = ours.tool_bench(trial, "--size", "1MiB", "--depth", 1, every_cable=every_cable)
    return {"Gb/s": report["bits_per_second"] / 1e9}


def one_at_a_time_on_one_cable(trial: Trial) -> dict[str, float]:
    for cable in range(1, len(trial.bed.rates)):
        trial.bed.cables("delete", cable)
    return one_at_a_time(trial)


def by_size(trial: Trial) -> dict[str, float]:
    return {f"Gb/s at {size:.0f} B": gigabits for size, gigabits in trial.series}


def our_sizes(trial: Trial) -> dict[str, float]:
    for size in SIZES:
        report = ours.tool_bench(trial, "--size", size, every_cable=False)
        trial.series.append((size, report["bits_per_second"] / 1e9))
    return by_size(trial)


def ucx_sizes(trial: Trial) -> dict[str, float]:
    for size in SIZES:
        trial.series.append((size, ucx.gigabits(trial, size, expected=7 if size > 1 << 18 else 2)))
    return by_size(trial)


ROWS = [
    Row("bulk/equal", "4 MiB messages on 4 × 2 Gb/s", cables=EQUAL,
        contenders={**OURS, "limit": sockets.limit, "mptcp": mptcp.bulk, "ucx": ucx.bulk(SIZE, 7)},
        targets=of_the_limit(0.97) + ahead_of("mptcp", "ucx")),
    Row("bulk/unequal", "4 MiB messages on 4 + 2 + 1 + 0.5 Gb/s", cables=UNEQUAL,
        contenders={**OURS, "limit": sockets.limit, "mptcp": mptcp.bulk, "ucx": ucx.bulk(SIZE, 2)},
        targets=of_the_limit(0.95) + ahead_of("mptcp", "ucx")),
    Row("bulk/medium", "16 KiB messages on 4 + 2 + 1 + 0.5 Gb/s", cables=UNEQUAL,
        contenders={"send": ours.bulk("send", "--size", MEDIUM), "limit": sockets.limit,
                    "ucx": ucx.bulk(MEDIUM, 1)},
        targets=[Target("send", "Gb/s", ">=", 0.85, ["limit"]), *ahead_of("ucx")]),
    cpu_bound("bulk/fast", "4 MiB messages on 4 × 10 Gb/s", ["10gbit"] * 4,
              [Target("send", "Gb/s", ">=", 0.95, ["limit", "limit-reno"]),
               Target("send", "Gb/s", ">=", 1, ["ucx", "ucx-reno"])]),
    cpu_bound("bulk/open", "4 MiB messages on one open cable", ["open"], []),
    Row("bulk/one-message", "One 1 MiB message at a time on 4 × 2 Gb/s, with 32 KiB token buckets",
        cables=["2gbit/32kb"] * 4,
        # So small a bucket costs the host a timer for each packet. The limit shows what that leaves.
        contenders={"four-cables": one_at_a_time, "one-cable": one_at_a_time_on_one_cable,
                    "limit-reno": sockets.without_pacing(sockets.limit)},
        targets=[Target("four-cables", "Gb/s", ">=", 0.9, ["limit-reno"])]),
    Row("bulk/sizes", "Throughput by message size on 4 × 2 Gb/s", cables=EQUAL, rounds=1, seconds=1,
        contenders={"usbrdma": our_sizes, "ucx": ucx_sizes},
        plot=Plot("throughput-by-size.svg", "message size", "Gb/s", x_is_size=True)),
]
