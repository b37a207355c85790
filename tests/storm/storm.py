#!/usr/bin/env python3
"""Runs ranks on random networks through random faults. Every result must be exact, no rank may
fail, and every usable cable must carry data before the faults and after them.

A seed decides the network, the faults and the ranks' work, but not the timing. USBRDMA_TEST_SEED
replays one and shows its events. Each seed has a sandbox of its own, and needs no root.
"""

import argparse
import enum
import os
import secrets
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

from faults import Faults, Overloaded
from network import CABLES, Network
from ranks import Failure, Ranks, note

ATTEMPTS = 3


class Verdict(enum.IntEnum):
    """The exit status of a seed's sandbox."""

    PASSED = 0
    FAILED = 1
    OVERLOADED = 75


def run_seed(program: str, seed: int) -> Verdict:
    random = Random(seed)
    network = Network(random)
    note(f"seed {seed}: {network}")
    network.build(random)
    for cable in network.cables:
        note(str(cable))
    ranks = Ranks(program, seed, network)
    try:
        ranks.expect_progress()
        note("joined")
        ranks.expect_data_on(network.cables)
        faults = Faults(random, network, ranks)
        for _ in range(random.randint(2, 4)):
            faults.wave()
        note("the faults are over")
        ranks.expect_data_on(faults.usable)
        ranks.expect_clean_end()
    except Failure as failure:
        note(f"FAILED: {failure}")
        return Verdict.FAILED
    except Overloaded as cause:
        note(f"the machine is overloaded: {cause}")
        return Verdict.OVERLOADED
    finally:
        ranks.close()
    return Verdict.PASSED


def run_in_sandbox(program: str, seed: int, verbose: bool) -> bool:
    for _ in range(ATTEMPTS):
        began = time.monotonic()
        done = subprocess.run(
            [CABLES, "--sandbox", sys.executable, "-B", __file__, program, "--inside", str(seed)],
            stdout=None if verbose else subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
        )
        verdict = Verdict(done.returncode) if done.returncode in set(Verdict) else Verdict.FAILED
        events = "" if verdict is Verdict.PASSED or verbose else done.stdout
        seconds = time.monotonic() - began
        print(f"{events}USBRDMA_TEST_SEED={seed}: {verdict.name} in {seconds:.1f} s\n", end="", flush=True)
        if verdict is not Verdict.OVERLOADED:
            break
    return verdict is Verdict.PASSED


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", help="the built tests/storm/rank")
    parser.add_argument("--seeds", type=int, nargs="+", metavar="SEED", help="run these")
    parser.add_argument("--count", type=int, default=8, help="or this many in a row (default: 8)")
    parser.add_argument("--first", type=int, default=secrets.randbelow(10**9), help="from this one (default: random)")
    parser.add_argument("--jobs", type=int, default=4, help="seeds at a time (default: 4)")
    parser.add_argument("--inside", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not os.access(options.program, os.X_OK):
        parser.error(f"{options.program} is no program: build the target tests/storm/rank")
    if min(options.count, options.jobs) < 1:
        parser.error("--count and --jobs must be at least 1")
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if options.inside is not None:
        return run_seed(options.program, options.inside)

    seeds = options.seeds or range(options.first, options.first + options.count)
    if replayed := os.environ.get("USBRDMA_TEST_SEED"):
        seeds = [int(replayed)]
    with ThreadPoolExecutor(options.jobs) as pool:
        passed = list(pool.map(lambda seed: run_in_sandbox(options.program, seed, len(seeds) == 1), seeds))
    failed = [seed for seed, ok in zip(seeds, passed, strict=True) if not ok]
    print(f"{len(seeds) - len(failed)} of {len(seeds)} seeds passed" + (f"; failed: {failed}" if failed else ""))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
