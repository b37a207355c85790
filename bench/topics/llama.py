"""One token's traffic between llama.cpp and its workers, as counted for a model of 8 layers and a
vocabulary of 32,000. The time is what a token takes beyond the worker's computing."""

from dataclasses import astuple, dataclass

from harness import Measure, Row, Target, Trial, ours
from peers import mptcp, sockets


@dataclass(frozen=True)
class Token:
    sends: int
    round_trips: int
    bytes_out: int
    bytes_back: int
    #: Before each answer.
    compute_microseconds: int


TOKENS = {"layer": Token(24, 1, 6_324, 128_008, 2000), "tensor": Token(432, 34, 2_900_616, 161_040, 300)}


def over(link: str, token: Token, under_exec: bool = False) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        if link == "mptcp":
            mptcp.tune(trial.bed)
        caller, listener = ours.workload(trial, f"token-{link}", trial.seconds, astuple(token), pin=True,
                                         prefix=ours.under_exec(trial) if under_exec else ())
        report = caller.json()
        listener.wait()
        trial.bed.check_counters(report["bytes"], every_cable=False)
        return {"p50 µs": report["p50_seconds"] * 1e6, "p99 µs": report["p99_seconds"] * 1e6}

    return measure


def row(name: str, title: str, token: Token, cables: list[str], bound: float) -> Row:
    rivals = {link: over(link, token) for link in ("socket", "mptcp")}
    rivals |= {f"{link}-reno": sockets.without_pacing(measure) for link, measure in rivals.items()}
    return Row(f"llama/{name}", f"One token's traffic, {title}", cables=cables, seconds=2,
               contenders={"usbrdma": over("channel", token), "exec": over("socket", token, True), **rivals},
               targets=[Target("exec", "p50 µs", "<=", bound, ["socket", "socket-reno"]),
                        Target("exec", "p50 µs", "<=", 1, ["mptcp", "mptcp-reno"])])


ROWS = [
    *(row(split, f"split by {split}, on one open cable", token, ["open"], 1.05) for split, token in TOKENS.items()),
    # With the usual token bucket, a whole answer would pass at once after each pause.
    *(row(f"{split}-2-cables", f"split by {split}, on 2 × 2 Gb/s", token, ["2gbit/20kb"] * 2, 1)
      for split, token in TOKENS.items()),
]
