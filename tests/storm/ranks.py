"""Runs a rank on each host of a network, and watches what they and the cables do."""

import os
import resource
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from network import SLOW_MBIT, Cable, Network, Port, inside

PEER_TIMEOUT = 6
PATIENCE = 40
STARTED = time.monotonic()


class Failure(Exception):
    """The product did not do what it promises."""


def note(text: str) -> None:
    print(f"{time.monotonic() - STARTED:6.2f} {text}\n", end="", flush=True)


class Rank:
    def __init__(self, program: str, seed: int, network: Network, number: int) -> None:
        self.number = number
        self.step = 0
        self.lanes = Counter[str]()  # The bytes sent by the lanes of each interface.
        variables = {
            "USBRDMA_RANK": str(number),
            "USBRDMA_SIZE": str(network.size),
            "USBRDMA_COORDINATOR": network.coordinator_for(number),
            "USBRDMA_PEER_TIMEOUT_MS": str(PEER_TIMEOUT * 1000),
            "USBRDMA_LANES": "tcp",
        }
        self.process = subprocess.Popen(
            [*inside(number), program, str(seed)], env=os.environ | variables,
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
        )
        resource.prlimit(self.process.pid, resource.RLIMIT_NOFILE, (1024, 1024))
        self.reader = threading.Thread(target=self._read)
        self.reader.start()

    def _read(self) -> None:
        assert self.process.stdout is not None
        for line in self.process.stdout:
            if not line.startswith("step "):
                note(f"rank {self.number}: {line.rstrip()}")
                continue
            _, step, *lanes = line.split()
            sent = Counter[str]()
            for lane in lanes:
                name, count = lane.split("=")
                sent[name.removeprefix("tcp:").split("#")[0]] += int(count)
            self.step, self.lanes = int(step), sent

    def tell(self, command: str) -> None:
        assert self.process.stdin is not None
        try:
            os.write(self.process.stdin.fileno(), f"{command}\n".encode())
        except BrokenPipeError:
            raise Failure(f"rank {self.number} has ended") from None

    def bytes_sent(self, interface: str) -> int:
        """As the kernel counts them."""
        for line in Path(f"/proc/{self.process.pid}/net/dev").read_text().splitlines():
            name, _, counters = line.partition(":")
            if name.strip() == interface:
                return int(counters.split()[8])
        raise RuntimeError(f"host {self.number} has no {interface}")


class Ranks:
    def __init__(self, program: str, seed: int, network: Network) -> None:
        self.all = [Rank(program, seed, network, number) for number in range(network.size)]

    def _wait(self, missing: Callable[[], Sequence[str]]) -> None:
        deadline = time.monotonic() + PATIENCE
        while True:
            for rank in self.all:
                if rank.process.poll() is not None:
                    raise Failure(f"rank {rank.number} ended with status {rank.process.returncode}")
            if not (left := missing()):
                return
            if time.monotonic() > deadline:
                raise Failure(f"after {PATIENCE} s, {'; '.join(left)}")
            time.sleep(0.05)

    def expect_progress(self) -> None:
        """Waits for a whole step that has begun after this call."""
        goal = max(rank.step for rank in self.all) + 3
        self._wait(lambda: [f"rank {rank.number} is at step {rank.step}" for rank in self.all if rank.step < goal])

    def expect_data_on(self, cables: Sequence[Cable]) -> None:
        """Waits until the kernel and a lane have both counted new bytes, at each end of each cable."""

        def counts(port: Port) -> tuple[int, int]:
            rank = self.all[port.host]
            return rank.bytes_sent(port.name), rank.lanes[port.name]

        before = {port: counts(port) for cable in cables for port in cable.rank_ports}

        def idle() -> list[str]:
            found = []
            for cable in cables:
                # A slow lane beside a fast one is rightly given little.
                goal = 32 << 10 if cable.mbit == SLOW_MBIT else 256 << 10
                for port in cable.rank_ports:
                    sent = [now - then for now, then in zip(counts(port), before[port], strict=True)]
                    if min(sent) < goal:
                        found.append(f"cable {cable.number} has carried {sent[0]} bytes from {port.host}:{port.name}, "
                                     f"and its lanes {sent[1]}, of {dict(self.all[port.host].lanes)}")
            return found

        self._wait(idle)

    def expect_clean_end(self) -> None:
        self.all[0].tell("stop")
        for rank in self.all:
            try:
                status = rank.process.wait(PATIENCE)
            except subprocess.TimeoutExpired:
                raise Failure(f"rank {rank.number} has not closed after {PATIENCE} s") from None
            if status != 0:
                raise Failure(f"rank {rank.number} ended with status {status}")

    def close(self) -> None:
        for rank in self.all:
            rank.process.kill()
        for rank in self.all:
            rank.process.wait()
            rank.reader.join()
