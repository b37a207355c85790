"""Results as a table and as JSON."""

import json
import math
import os
import platform
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from .runner import Result


def _figure(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def show(result: Result) -> None:
    print(f"\n{result.row.name}: {result.row.title}")
    for name, metrics in result.samples.items():
        for metric, values in metrics.items():
            spread = f"{_figure(min(values))} to {_figure(max(values))}, n={len(values)}"
            print(f"  {name:14} {_figure(statistics.median(values)):>9} {metric:22} ({spread})")
    for name, reason in result.skipped.items():
        print(f"  {name:14} skipped: {reason}")
    for name, reason in result.failed.items():
        print(f"  {name:14} FAILED: {reason}")
    for verdict in result.verdicts():
        target = verdict.target
        subject = f"{target.contender} / {verdict.rival}" if verdict.rival else target.contender
        print(f"  {'holds ' if verdict.holds else 'MISSED'}  {subject}, {target.metric}: "
              f"{_figure(verdict.value)}, wanted {target.relation} {target.bound:g}")
    print(end="", flush=True)


def _processor() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def _finite(value: object) -> object:
    """JSON has no infinity, so "never" is written as null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(results: Sequence[Result], path: Path) -> None:
    rows = [
        {
            "name": result.row.name,
            "title": result.row.title,
            "cables": result.row.cables,
            "seconds": result.seconds,
            "samples": result.samples,
            "cable_bytes": result.cable_bytes,
            "series": result.series,
            "skipped": result.skipped,
            "failed": result.failed,
            "targets": [{**asdict(verdict), "holds": verdict.holds} for verdict in result.verdicts()],
        }
        for result in results
    ]
    machine = {
        "processor": _processor(),
        "cores": len(os.sched_getaffinity(0)),
        "kernel": platform.release(),
    }
    path.write_text(json.dumps(_finite({"version": 1, "machine": machine, "rows": rows})) + "\n")
