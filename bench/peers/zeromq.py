"""ZeroMQ, through zeromq_rate.cpp."""

from harness import Trial

PORT = 5401


def message_rate(trial: Trial) -> dict[str, float]:
    """Not pinned, because ZeroMQ has an I/O thread beside each application thread."""
    bed, program = trial.bed, trial.program("zeromq_rate")
    endpoint = f"tcp://{bed.address(1)}:{PORT}"
    receiver = bed.serve(1, PORT, program, "pull", endpoint)
    bed.start(0, program, "push", endpoint, trial.seconds).wait()
    report = receiver.json()
    bed.check_counters(report["messages"] * 64)
    return {"million/s": report["messages"] / report["seconds"] / 1e6}
