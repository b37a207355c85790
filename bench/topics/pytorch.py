"""The PyTorch backend beside Gloo, with a rank on each of two hosts. Gloo has threads, so neither is pinned."""

import subprocess
import tempfile
from typing import Any

from harness import ROOT, Measure, Row, Skipped, Target, Trial
from harness.ours import place
from peers import sockets

from .collectives import microseconds

SMALL, LARGE = 16 << 10, 64 << 20
HAS_ALL = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, ['torch', 'transformers', 'usbrdma'])))"


def job(trial: Trial, backend: str, *work: object) -> Any:
    """Gloo is told of every cable, and so makes a device for each."""
    python, bed = trial.need("python3"), trial.bed
    if subprocess.run([python, "-c", HAS_ALL], check=False).returncode != 0:
        raise Skipped(f"{python} lacks torch, transformers or usbrdma")
    variables = {
        "WORLD_SIZE": "2", "MASTER_ADDR": bed.address(0), "MASTER_PORT": "29500", "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": ",".join(f"cable{number}" for number in range(len(bed.rates))),
        # The two hosts share a kernel, and here stand for two machines.
        "USBRDMA_LANES": "tcp",
    }
    ranks = [bed.start(rank, python, ROOT / "bench/programs/torch_trial.py", backend, *work,
                       env={**variables, "RANK": str(rank)}) for rank in range(2)]
    ranks[1].wait(300)
    return ranks[0].json()


def all_reduce(backend: str, size: int) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        report = job(trial, backend, "all-reduce", size, trial.seconds)
        trial.bed.check_counters(2 * report["calls"] * size, every_cable=False)
        return {"mean µs": report["mean_seconds"] * 1e6, "p50 µs": report["median_seconds"] * 1e6}

    return measure


def with_overhead(trial: Trial) -> dict[str, float]:
    """Ours, and what it takes beyond the C++ call and PyTorch's own part."""
    ours = dict(all_reduce("usbrdma", SMALL)(trial))
    pytorch = job(trial, "nothing", "all-reduce", SMALL, trial.seconds)["median_seconds"] * 1e6
    program = trial.program("all_reduce")
    plain = microseconds([
        trial.bed.start(rank, program, SMALL, trial.seconds,
                        env={**place(rank, 2, trial.bed.address(0)), "USBRDMA_LANES": "tcp"})
        for rank in range(2)
    ])["p50 µs"]
    return {**ours, "C++ p50 µs": plain, "PyTorch p50 µs": pytorch, "extra µs": ours["p50 µs"] - plain - pytorch}


def decode(backend: str) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        with tempfile.TemporaryDirectory() as folder:
            return {"tokens/s": job(trial, backend, "decode", folder, 64)["tokens_per_second"]}

    return measure


def gloo(measure: Measure) -> dict[str, Measure]:
    return {"gloo": measure, "gloo-reno": sockets.without_pacing(measure)}


RIVALS = ["gloo", "gloo-reno"]
ROWS = [
    Row("pytorch/16KiB", "dist.all_reduce of 16 KiB on one open cable", cables=["open"], rounds=3, seconds=1,
        contenders={"usbrdma": with_overhead, **gloo(all_reduce("gloo", SMALL))},
        targets=[Target("usbrdma", "mean µs", "<=", 0.2, RIVALS), Target("usbrdma", "extra µs", "<=", 10)]),
    Row("pytorch/64MiB", "dist.all_reduce of 64 MiB on 4 × 2 Gb/s", cables=["2gbit"] * 4, rounds=3, seconds=1,
        contenders={"usbrdma": all_reduce("usbrdma", LARGE), **gloo(all_reduce("gloo", LARGE))},
        targets=[Target("usbrdma", "mean µs", "<=", 0.3, RIVALS)]),
    Row("pytorch/decode", "Tensor-parallel decoding in transformers, on one open cable", cables=["open"], rounds=3,
        contenders={"usbrdma": decode("usbrdma"), **gloo(decode("gloo"))},
        targets=[Target("usbrdma", "tokens/s", ">=", 1, RIVALS)]),
]
