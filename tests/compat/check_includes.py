#!/usr/bin/env python3
"""Checks that each released header still brings in every public header that it did.

usage: check_includes.py RELEASED TODAY    Each is an include folder.
"""

import re
import sys
from pathlib import Path

PUBLIC = set(Path(__file__).with_name("public_headers.txt").read_text().split())
# All that is public in this one is `lane_kind`, which is now in the other.
MOVED = {"usbrdma/lanes/transport.hpp": "usbrdma/lanes/kind.hpp"}


def reach(folder: Path, header: str) -> set[str]:
    found, pending = {header}, [header]
    while pending:
        text = (folder / pending.pop()).read_text()
        new = set(re.findall(r"^#include <(usbrdma/.*)>", text, re.MULTILINE)) - found
        found |= new
        pending += new
    return found


def problems(released: Path, today: Path) -> list[str]:
    return [
        f"{header} no longer includes {lost}"
        for header in sorted(PUBLIC)
        for now in [reach(today, header)]
        for lost in sorted(reach(released, header) & PUBLIC)
        if MOVED.get(lost, lost) not in now
    ]


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1]), Path(sys.argv[2]))) or None)
