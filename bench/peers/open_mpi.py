"""Open MPI, with two ranks on one host that are bound to cores."""

from harness import Trial
from harness.bed import Process


def start(trial: Trial, lanes: str, program: str, *arguments: object) -> Process:
    transport = {"tcp": "tcp,self", "shm": "vader,self"}[lanes]
    return trial.bed.start(
        0, trial.need("mpirun"), "--allow-run-as-root", "-n", 2, "--use-hwthread-cpus",
        "--bind-to", "hwthread", "--mca", "pml", "ob1", "--mca", "btl", transport,
        "--mca", "btl_tcp_if_include", "lo", trial.program(program), *arguments,
    )
