"""Verbs lanes: bulk over soft-RoCE in the QEMU guest, and costs counted on the USB4 model.

The guest is emulated, so only the ratio means anything there.
"""

import json
import re
import shlex
import subprocess

from harness import Row, Target, Trial
from harness.bed import ROOT, Failed
from harness.rows import Measure

SIZE = 1 << 20
DEPTH = 8
ENDS = ("initiator", "target")
STEPS = "page steps a KiB"
GUEST = ROOT / "scripts/rdma-guest"
COUNTERS = "cat /sys/class/net/l0a/statistics/[rt]x_bytes"


def download_guest() -> None:
    # It prints the cause of a failure, and the row then skips or fails.
    subprocess.run([GUEST, "--prepare"], check=False)


def in_guest(trial: Trial, server: str, client: str, port: int) -> tuple[str, int]:
    """What the client printed, and the bytes that the cable carried."""
    trial.need("qemu-system-x86_64")
    # Through `cat`, the client sees no terminal and draws no display.
    script = (f"{server} >/dev/null & until [[ $(ss -Hltn 'sport = {port}') ]]; do sleep 0.1; done;"
              f"set -o pipefail; {client} 2>&1 | cat && wait $! && {COUNTERS}")
    done = subprocess.run([GUEST, "--parallel", "--timeout", "120", script],
                          capture_output=True, text=True, check=False)
    if done.returncode != 0:
        output = done.stdout + done.stderr
        raise Failed(f"the guest ended with status {done.returncode}: {output[-2000:]}")
    *lines, received, sent = done.stdout.splitlines()
    return "\n".join(lines), int(received) + int(sent)


def checked(bits_per_second: float, claimed: int, carried: int) -> dict[str, float]:
    if not 0 < claimed <= carried or bits_per_second <= 0:
        raise Failed(f"{claimed} bytes at {bits_per_second:.0f} b/s were claimed, and the cable "
                     f"carried {carried}")
    return {"Mb/s": bits_per_second / 1e6}


def ours(operation: str) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        tool = f"{shlex.quote(str(trial.tool))} bench"
        output, carried = in_guest(
            trial, f"USBRDMA_LANES=verbs:rxe1 {tool} --listen 127.0.0.1:7471 --once",
            f"USBRDMA_LANES=verbs:rxe0 {tool} 127.0.0.1:7471 --json --op {operation}"
            f" --size {SIZE} --depth {DEPTH} --seconds {trial.seconds}", 7471)
        report = json.loads(output[output.index("{"):])
        return checked(report["bits_per_second"], report["bytes"], carried)

    return measure


def ib_write_bw(trial: Trial) -> dict[str, float]:
    # By count, since its timed mode samples only the middle of a run and can find nothing there.
    count = max(2 * DEPTH, round(trial.seconds * 40))
    command = f"{trial.need('ib_write_bw')} -x 1 -F -N -s {SIZE} -t {DEPTH} -n {count}"
    output, carried = in_guest(trial, f"{command} -d rxe1", f"{command} -d rxe0 127.0.0.1", 18515)
    found = re.search(rf"^ *{SIZE} +(\d+) +\S+ +(\S+)", output, re.MULTILINE)
    if found is None:
        raise Failed(f"ib_write_bw printed no result: {output[-2000:]}")
    return checked(float(found[2]) * 8 * 2**20, int(found[1]) * SIZE, carried)


def calls(workload: str) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        report = trial.bed.start(0, trial.program("verbs_calls"), workload, trial.seconds).json()
        return {f"calls at {end}": report[end] for end in ENDS}

    return measure


def calls_row(name: str, unit: str, budgets: dict[str, float | None]) -> Row:
    return Row(f"verbs/{name}", f"Verbs calls {unit} on the USB4 model, empty polls aside",
               contenders={workload: calls(workload) for workload in budgets}, rounds=3, seconds=1,
               targets=[Target(workload, f"calls at {end}", "<=", most)
                        for workload, most in budgets.items() if most is not None for end in ENDS])


def at_far_end(operation: str, mebibytes: int) -> Measure:
    def measure(trial: Trial) -> dict[str, float]:
        report = trial.bed.start(0, trial.program("verbs_calls"), operation, trial.seconds,
                                 mebibytes, 1).json()
        return {STEPS: report["page_steps_a_byte"] * 1024, "registrations": report["registrations"],
                "calls a MiB": max(report[end] for end in ENDS)}

    return measure


def regions_row() -> Row:
    cases = {f"{operation} {mebibytes} MiB": (operation, mebibytes)
             for operation in ("send", "write", "read") for mebibytes in (1, 16, 256, 4096)}
    targets = [Target(name, STEPS, "<=", 1.25, [f"{operation} 1 MiB"])
               for name, (operation, mebibytes) in cases.items() if mebibytes > 1]
    for name in cases:
        targets += [Target(name, "registrations", "<=", 1023), Target(name, "calls a MiB", "<=", 16)]
    return Row("verbs/usb4-regions", "The last MiB of a region at both ends, on the USB4 model",
               contenders={name: at_far_end(*case) for name, case in cases.items()},
               targets=targets, rounds=3, seconds=0.5)


ROWS = [
    # An end that sleeps between messages also arms its queue and reads an event: two calls more.
    calls_row("calls-small", "for each 64 B message",
              {"ping-pong": 3, "stream": 3, "burst": 0.99, "after-sleep": None}),
    calls_row("calls-bulk", "for each MiB of 4 MiB transfers",
              {"send": 16, "send-plain": 16, "write": 16, "read": 16}),
    regions_row(),
    Row("verbs/bulk", "1 MiB transfers over one soft-RoCE cable, in the guest", rounds=3,
        download=download_guest,
        contenders={"usbrdma write": ours("write"), "usbrdma send": ours("send"),
                    "ib_write_bw": ib_write_bw},
        targets=[Target("usbrdma write", "Mb/s", ">=", 0.9, ["ib_write_bw"]),
                 Target("usbrdma send", "Mb/s", ">=", 0.9, ["ib_write_bw"])]),
]
