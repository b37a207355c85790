"""Runs the `usbrdma` binary that $USBRDMA_TOOL names, as a user would."""

import os
import re
import select
import subprocess
import tempfile
import time
import unittest
from collections.abc import Mapping, Sequence
from pathlib import Path

TOOL = os.environ["USBRDMA_TOOL"]
CABLES = str(Path(__file__).resolve().parents[2] / "scripts/cables")
PATIENCE = 120

os.environ["XDG_CONFIG_HOME"] = os.devnull  # Hides the default key of whoever runs the tests.

Finished = subprocess.CompletedProcess[str]


class Running:
    """The tool in the background."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        self.process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE,
            env={**os.environ, **env},
        )
        self._seen = b""

    def expect(self, pattern: str) -> re.Match[str]:
        """Waits until a whole line of standard output matches `pattern`."""
        assert self.process.stdout is not None
        deadline = time.monotonic() + PATIENCE
        while True:
            lines = self._seen[: self._seen.rfind(b"\n") + 1].decode(errors="replace")
            if match := re.search(pattern, lines, re.MULTILINE):
                return match
            ready, _, _ = select.select([self.process.stdout], [], [], max(0, deadline - time.monotonic()))
            more = os.read(self.process.stdout.fileno(), 65536) if ready else b""
            if not more:
                raise AssertionError(f"never printed {pattern!r}: {self.stop()}")
            self._seen += more

    def wait(self) -> Finished:
        output, errors = self.process.communicate(timeout=PATIENCE)
        return subprocess.CompletedProcess(
            self.process.args, self.process.returncode,
            (self._seen + output).decode(errors="replace"), errors.decode(errors="replace"),
        )

    def stop(self) -> Finished:
        self.process.kill()
        return self.wait()


class Hosts:
    """Test hosts from scripts/cables."""

    def __init__(self) -> None:
        self.name = f"cli{os.getpid()}"

    def __call__(self, *arguments: object) -> str:
        return subprocess.check_output([CABLES, self.name, *map(str, arguments)], text=True)

    def on(self, host: int) -> list[str]:
        """For the `prefix` of `ToolTest.start`."""
        return [CABLES, self.name, "exec", str(host)]

    def bytes_sent(self, host: int) -> list[int]:
        return [int(line.split()[1]) for line in self("bytes", host).splitlines()]


class ToolTest(unittest.TestCase):
    """Whatever a test starts or makes through these methods ends with the test."""

    def start(
        self, *arguments: object, env: Mapping[str, str] | None = None, prefix: Sequence[str] = (),
        tool: str = TOOL,
    ) -> Running:
        running = Running([*prefix, tool, *map(str, arguments)], env or {})
        self.addCleanup(running.process.__exit__, None, None, None)
        self.addCleanup(running.process.kill)
        return running

    def succeeds(
        self, *arguments: object, env: Mapping[str, str] | None = None, prefix: Sequence[str] = ()
    ) -> str:
        """Returns standard output."""
        done = self.start(*arguments, env=env, prefix=prefix).wait()
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout

    def fails(
        self, status: int, words: str, *arguments: object, env: Mapping[str, str] | None = None,
        prefix: Sequence[str] = (),
    ) -> None:
        """Checks the exit status, and that standard error holds `words`."""
        done = self.start(*arguments, env=env, prefix=prefix).wait()
        self.assertEqual(done.returncode, status, done.stderr)
        self.assertIn(words, done.stderr)

    def folder(self) -> Path:
        return Path(self.enterContext(tempfile.TemporaryDirectory()))

    def hosts(self, *command: object) -> Hosts:
        """Makes hosts, as in `hosts("up", "1gbit", "1gbit")` or `hosts("ring", 3)`."""
        if os.geteuid() != 0:
            print(f"SKIPPED: {self.id()} needs root or user namespaces")
            self.skipTest("cannot make hosts")
        hosts = Hosts()
        self.addCleanup(hosts, "down")
        hosts(*command)
        return hosts
