"""What one measurement has to work with."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from .bed import ROOT, Bed, Failed


class Skipped(Exception):
    """A contender cannot run here, because something is not installed."""


class Build:
    """A Meson build of the project, whose targets are compiled when a row first asks for them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._made: set[str] = set()

    def target(self, name: str) -> Path:
        if name not in self._made:
            if not (self._folder / "build.ninja").exists():
                self._run("meson", "setup", self._folder, ROOT, "--buildtype=release", "-Dbench=true",
                          "-Dtests=false", "-Dexamples=false")
            self._run("ninja", "-C", self._folder, "build.ninja")
            if f"\n{name}:" not in self._run("ninja", "-C", self._folder, "-t", "targets", "all"):
                raise Skipped(f"{name} is not built, for want of a library that it needs")
            if sys.stderr.isatty():
                print(f"\r\033[Kbuilding {name}", end="", file=sys.stderr, flush=True)
            self._run("ninja", "-C", self._folder, name)
            self._made.add(name)
        return self._folder / name

    @staticmethod
    def _run(*command: object) -> str:
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise Failed(f"cannot build:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
        return done.stdout


@dataclass
class Trial:
    """One contender's turn in one round."""

    bed: Bed
    seconds: float
    round: int
    build: Build
    #: Points for the row's plot, if the contender adds any.
    series: list[tuple[float, float]] = field(default_factory=list)

    @property
    def tool(self) -> Path:
        return self.build.target("apps/cli/usbrdma")

    def program(self, name: str) -> Path:
        """An executable of bench/meson.build."""
        return self.build.target(f"bench/{name}")

    @staticmethod
    def need(command: str) -> str:
        """Finds a peer's command in $USBRDMA_BENCH_PATH or $PATH, or skips the contender."""
        path = shutil.which(command, path=os.environ.get("USBRDMA_BENCH_PATH", ""))
        path = path or shutil.which(command)
        if path is None:
            raise Skipped(f"{command} is in neither PATH nor USBRDMA_BENCH_PATH")
        return path
