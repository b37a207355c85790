"""One token's traffic between llama.cpp and its workers, as counted for a model of 8 layers and a
vocabulary of 32,000. The time is what a token takes beyond the worker's computing."""

from dataclasses import astuple, dataclass

from harness import Measure, Row, Trial, ours
from peers import sockets


@dataclass(frozen=True)
class Token:
    sends: int
    round_trips: int
    bytes_out: int
    bytes_back: int
    #: Before each answer.
    compute_microseconds: int


TOKENS = {"layer": Token(24, 1, 6_324, 128_008, 2000), "tensor": Token(432, 34, 2_900_616, 161_040, 300)}


def over(link: str, token: Token) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        caller, listener = ours.workload(trial, f"token-{link}", trial.seconds, astuple(token), pin=True)
        report = caller.json()
        listener.wait()
        trial.bed.check_counters(report["bytes"])
        return {"p50 µs": report["p50_seconds"] * 1e6, "p99 µs": report["p99_seconds"] * 1e6}

    return measure


ROWS = [
    Row(f"llama/{split}", f"One token's traffic, split by {split}", cables=["open"], seconds=2,
        contenders={"usbrdma": over("channel", token), "socket": over("socket", token),
                    "socket-reno": sockets.without_pacing(over("socket", token))})
    for split, token in TOKENS.items()
]
