"""What a ring of four loses with a cable, and how fast a stream is through another rank."""

import time
from collections.abc import Sequence
from itertools import pairwise

from harness import Measure, Row, Target, Trial
from harness.bed import Failed, Process
from harness.ours import place

SIZE = 4 << 20
#: The time that the ranks get to join and warm up.
SETTLE = 2.0


def start(trial: Trial, shape: str, ranks: int, mode: str, seconds: float) -> list[Process]:
    program = trial.program("relay")
    trial.bed.cables(shape, ranks, "1gbit")
    return [trial.bed.start(rank, program, mode, SIZE, seconds,
                            env=place(rank, ranks, f"10.88.{max(rank - 1, 0)}.1"))
            for rank in range(ranks)]


def ends_of_calls(ranks: Sequence[Process]) -> list[float]:
    for rank in ranks:
        rank.wait()
    times: list[float] = ranks[2].json()
    return times


def gigabits(times: Sequence[float]) -> float:
    if len(times) < 3:
        raise Failed("too few calls ended")
    return (len(times) - 1) * SIZE * 8e-9 / (times[-1] - times[0])


def through_a_fault(fault: str) -> Measure:
    """The stall is the whole time of the longest call, so it includes that call's own work."""

    def measure(trial: Trial) -> dict[str, float]:
        ranks = start(trial, "ring", 4, "reduce", SETTLE + trial.seconds)
        time.sleep(SETTLE)
        before = time.monotonic()
        trial.bed.cables(fault, trial.round % 4)
        after = time.monotonic()
        times = ends_of_calls(ranks)
        if times[0] > before:
            raise Failed("the cable failed before the first call had ended")
        return {
            "stall ms": max(end - begin for begin, end in pairwise(times) if end > before) * 1e3,
            "Gb/s": gigabits([end for end in times if end > after + 0.5]),
        }

    return measure


def on_a_chain(trial: Trial) -> dict[str, float]:
    times = ends_of_calls(start(trial, "chain", 4, "reduce", 1 + trial.seconds))
    return {"Gb/s": gigabits([end for end in times if end > times[0] + 0.5])}


def stream(shape: str) -> Measure:
    """From rank 0 to rank 2, which a cable joins in a ring of three, and only rank 1 in a chain."""

    def measure(trial: Trial) -> dict[str, float]:
        times = ends_of_calls(start(trial, shape, 3, "stream", 1 + trial.seconds))
        # Two messages are in flight, and may end together.
        return {"Gb/s": gigabits([end for end in times[1::2] if end > times[0] + 0.5]) * 2}

    return measure


def fault_row(fault: str, title: str) -> Row:
    return Row(f"relay/{fault}", f"All-reduce of 4 MiB on a ring of four and 1 Gb/s cables: {title}",
               rounds=4, seconds=2, contenders={"usbrdma": through_a_fault(fault), "chain": on_a_chain},
               targets=[Target("usbrdma", "stall ms", "<=", 250),
                        Target("usbrdma", "Gb/s", ">=", 0.9, ["chain"])])


ROWS = [
    fault_row("pull", "one is pulled"),
    fault_row("mute", "one goes silent"),
    Row("relay/stream", "A stream over two 1 Gb/s cables and the rank between them", rounds=3, seconds=2,
        contenders={"usbrdma": stream("chain"), "one-cable": stream("ring")},
        targets=[Target("usbrdma", "Gb/s", ">=", 0.9, ["one-cable"])]),
]
