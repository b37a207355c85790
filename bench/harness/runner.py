"""Runs a row, and judges its targets."""

import math
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from .bed import Bed, Failed
from .rows import Row, Target
from .trial import Build, Skipped, Trial


@dataclass(frozen=True)
class Verdict:
    target: Target
    rival: str | None
    #: The median, or its ratio to the rival's.
    value: float

    @property
    def holds(self) -> bool:
        bound = self.target.bound
        return self.value <= bound if self.target.relation == "<=" else self.value >= bound


@dataclass
class Result:
    row: Row
    seconds: float
    #: For each contender and metric, one value a round.
    samples: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    series: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    #: For each contender, the bytes that each cable carried in its last round.
    cable_bytes: dict[str, list[int]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    def medians(self, metric: str) -> dict[str, float]:
        return {
            name: statistics.median(metrics[metric])
            for name, metrics in self.samples.items()
            if metric in metrics and name not in self.failed
        }

    def verdicts(self) -> Iterator[Verdict]:
        """One for each target whose contender, and one of whose rivals, was measured."""
        for target in self.row.targets:
            medians = self.medians(target.metric)
            if target.contender not in medians:
                continue
            ours = medians[target.contender]
            rivals = [name for name in target.rivals if name in medians]
            if rivals:
                best = (min if target.relation == "<=" else max)(rivals, key=medians.__getitem__)
                yield Verdict(target, best, ours / medians[best] if medians[best] else math.inf)
            elif not target.rivals:
                yield Verdict(target, None, ours)


def _progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)


def _take_turn(result: Result, name: str, number: int, build: Build) -> None:
    with Bed(result.row.cables) as bed:
        trial = Trial(bed, result.seconds, number, build)
        for metric, value in result.row.contenders[name](trial).items():
            result.samples.setdefault(name, {}).setdefault(metric, []).append(value)
        if trial.series:
            result.series[name] = trial.series
        if bed.rates:
            result.cable_bytes[name] = bed.counters()


def run_row(
    row: Row, build: Build, only: Sequence[str] | None, rounds: int | None, seconds: float | None
) -> Result:
    result = Result(row, seconds or row.seconds)
    for number in range(rounds or row.rounds):
        for name in row.contenders:
            if name in result.skipped or name in result.failed or (only and name not in only):
                continue
            _progress(f"{row.name}: round {number + 1}, {name}")
            try:
                _take_turn(result, name, number, build)
            except Skipped as reason:
                result.skipped[name] = str(reason)
            except Failed as reason:
                result.failed[name] = str(reason)
    _progress("")
    return result
