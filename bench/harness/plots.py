"""Draws a row's plot as SVG, with gnuplot."""

import shutil
import subprocess
from pathlib import Path

from .runner import Result


def draw(result: Result, folder: Path) -> None:
    plot = result.row.plot
    if plot is None or not result.series:
        return
    if shutil.which("gnuplot") is None:
        print(f"  {plot.file} skipped: gnuplot is not installed")
        return
    style = "linespoints pointtype 7 pointsize 0.5" if plot.x_is_size else "lines"
    script = [
        "set terminal svg size 720,360 font 'sans,13' background 'white'",
        f"set title '{result.row.title}'",
        f"set xlabel '{plot.x_label}'",
        f"set ylabel '{plot.y_label}'",
        "set yrange [0:*]; set grid; set border 3; set tics nomirror; set key outside right top",
        "set logscale x 4; set format x '%.0b %BB'" if plot.x_is_size else "",
        "plot " + ", ".join(f"'-' with {style} linewidth 2 title '{name}'" for name in result.series),
    ]
    for points in result.series.values():
        script += [f"{x} {y}" for x, y in points] + ["e"]
    folder.mkdir(parents=True, exist_ok=True)
    drawing = subprocess.check_output(["gnuplot"], input="\n".join(script) + "\n", text=True)
    (folder / plot.file).write_text(drawing)
