"""Test hosts from scripts/cables, and the processes that run on them."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
CABLES = str(ROOT / "scripts/cables")


class Failed(Exception):
    """A measurement went wrong, or cannot be trusted."""


class Process:
    """A program that runs in a process group of its own, with its output kept in files."""

    def __init__(self, command: Sequence[str], name: str, env: Mapping[str, str]) -> None:
        self.name = name
        self._output = tempfile.TemporaryFile()
        self._errors = tempfile.TemporaryFile()
        self._process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=self._output, stderr=self._errors,
            env={**os.environ, **env}, process_group=0,
        )

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def wait(self, timeout: float = 120) -> str:
        """Waits for the program to succeed, and returns what it printed."""
        try:
            status = self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise Failed(f"{self.name} did not finish within {timeout:g} s") from None
        self._output.seek(0)
        output = self._output.read().decode(errors="replace")
        if status != 0:
            self._errors.seek(0)
            errors = self._errors.read().decode(errors="replace").strip() or output.strip()
            raise Failed(f"{self.name} ended with status {status}: {errors[-2000:]}")
        return output

    def json(self, timeout: float = 120) -> Any:
        """As `wait`, for a program that prints JSON."""
        return json.loads(self.wait(timeout))

    def kill(self) -> None:
        if self.running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()
        self._output.close()
        self._errors.close()


class Bed:
    """Hosts 0 and 1 with a cable for each rate. With no rates, they have only their loopbacks."""

    def __init__(self, rates: Sequence[str]) -> None:
        self.rates = tuple(rates)
        self._name = f"bench{os.getpid()}"
        self._processes: list[Process] = []

    def __enter__(self) -> "Bed":
        if self.rates:
            self.cables("up", *self.rates)
        else:
            self.cables("hosts", 2)
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
        self.cables("down")

    def cables(self, *arguments: object) -> str:
        """Runs a command of scripts/cables on these hosts, such as `cables("mute", 2)`."""
        command = [CABLES, self._name, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise Failed(f"cables {' '.join(command[2:])}: {done.stderr.strip()}")
        return done.stdout

    def namespace(self, host: int) -> str:
        return f"{self._name}-{host}"

    @staticmethod
    def address(host: int, cable: int = 0) -> str:
        return f"10.88.{cable}.{host + 1}"

    def start(
        self, host: int, *command: object, pin: bool = False, env: Mapping[str, str] | None = None
    ) -> Process:
        """Starts a program that ends with the bed. With `pin`, each host gets a core to itself."""
        prefix = [CABLES, self._name, "exec", str(host)]
        if pin:
            cores = sorted(os.sched_getaffinity(0))
            prefix += ["taskset", "--cpu-list", str(cores[host % len(cores)])]
        process = Process([*prefix, *map(str, command)], Path(str(command[0])).name, env or {})
        self._processes.append(process)
        return process

    def serve(
        self, host: int, port: int, *command: object, pin: bool = False,
        env: Mapping[str, str] | None = None,
    ) -> Process:
        """As `start`, and returns once the program listens on the TCP `port`."""
        server = self.start(host, *command, pin=pin, env=env)
        deadline = time.monotonic() + 30
        while not self.cables("exec", host, "ss", "-Hltn", f"sport = {port}"):
            if not server.running:
                server.wait()
            if time.monotonic() > deadline:
                raise Failed(f"{server.name} does not listen on port {port}")
            time.sleep(0.02)
        return server

    def counters(self) -> list[int]:
        """The bytes that have crossed each cable, in both directions together."""
        lines = (line.split() for line in self.cables("bytes", 0).splitlines())
        return [int(sent) + int(received) for _, sent, received in lines]

    def check_counters(self, claimed: float, every_cable: bool = True) -> None:
        """Fails unless the cables carried the `claimed` bytes, and each of them 1% at least."""
        counters = self.counters()
        if sum(counters) < claimed:
            raise Failed(f"{claimed:.0f} bytes were claimed, but the cables carried {counters}")
        if every_cable and min(counters) < claimed / 100:
            raise Failed(f"a cable went unused: they carried {counters} bytes")
