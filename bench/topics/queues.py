"""mpmc_queue against other queues between threads."""

from harness import Measure, Row, Target, Trial

SINGLE = ["mpmc_queue", "tbb", "atomic_queue", "mutex", "moodycamel"]
BATCH = ["mpmc_queue-batch", "moodycamel-batch"]


def rate(queue: str, pairs: int) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        report = trial.bed.start(0, trial.program("queues"), queue, pairs, trial.seconds).json()
        return {"million/s": report["millions_per_second"]}

    return measure


ROWS = [
    Row(f"queues/{pairs}+{pairs}",
        f"8-byte items, singly and in batches of 64, through {pairs} + {pairs} threads",
        contenders={queue: rate(queue, pairs) for queue in SINGLE + BATCH}, seconds=1,
        targets=[Target("mpmc_queue", "million/s", ">=", 1, ["tbb", "atomic_queue", "mutex"]),
                 Target("mpmc_queue-batch", "million/s", ">=", 1, ["moodycamel-batch"])])
    for pairs in (1, 4)
]
