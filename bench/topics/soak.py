"""Ten minutes of two-way traffic while cables are pulled, muted and plugged at random.

Both sides check every byte and the order of every message, and fail if anything is lost or repeated.
USBRDMA_TEST_SEED repeats a run's traffic and its sequence of faults.
"""

import os
import random
import time

from harness import Row, Target, Trial, ours

CABLES = ["2gbit", "2gbit", "1gbit", "500mbit"]


def soak(trial: Trial) -> dict[str, float]:
    seed = int(os.environ.get("USBRDMA_TEST_SEED", random.randrange(1 << 31)))
    print(f"soak: USBRDMA_TEST_SEED={seed}", flush=True)
    choose, bed = random.Random(seed), trial.bed
    sides = ours.workload(trial, "soak", trial.seconds, [seed])
    time.sleep(1)

    # The last seconds are left calm, so that both sides count descriptors with every lane up.
    end = time.monotonic() + trial.seconds - 3
    broken: set[int] = set()
    faults = 0
    while time.monotonic() < end and all(side.running for side in sides):
        # When every cable is out, one returns well within the peer timeout.
        cable = choose.randrange(len(CABLES))
        if cable in broken:
            bed.cables("plug", cable)
        else:
            bed.cables(*choose.choice([("pull", cable), ("mute", cable), ("mute", cable, 0)]))
            faults += 1
        broken ^= {cable}
        time.sleep(choose.uniform(0, 1.5) if choose.random() < 0.7 else choose.uniform(0, 0.05))
    for cable in broken:
        bed.cables("plug", cable)

    reports = [side.json() for side in sides]
    total = sum(report["bytes"] for report in reports)
    bed.check_counters(total)
    return {
        "faults": faults,
        "GB verified": total / 1e9,
        "million operations": sum(report["operations"] for report in reports) / 1e6,
        "MiB gained": max(report["memory_gained"] for report in reports) / 2**20,
        "descriptors gained": max(report["descriptors_gained"] for report in reports),
    }


ROWS = [
    Row("soak", "Two-way traffic under random cable faults", cables=CABLES, rounds=1, seconds=600,
        contenders={"usbrdma": soak}, on_request=True,
        targets=[Target("usbrdma", "MiB gained", "<=", 2),
                 Target("usbrdma", "descriptors gained", "<=", 0)]),
]
