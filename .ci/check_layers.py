#!/usr/bin/env python3
"""Checks that each folder of the library includes only from the layers that it stands on, and that
the tool, the plugin, the Python extension and the examples use public names only."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A folder may include from itself and from those before it. Any may include version.hpp.
LAYERS = ["core", "memory", "io", "verbs", "protocol", "lanes", "channel", "group", "auth", "models"]
OPT_IN = {"auth", "models"}
# The engine does no I/O, so that the simulator can drive it.
FORBIDDEN = {"protocol": {"io", "verbs"}}
# Third-party headers, and the only folder that may include each.
CONFINED = {"sodium": "auth", "xxhash": "models", "nlohmann": "models", "CLI": None}

INCLUDE = re.compile(r'^\s*#\s*include\s*([<"])([^>"]+)[>"]')


def allowed_for(layer: str) -> set[str]:
    if layer not in LAYERS:
        return set(LAYERS) - OPT_IN | {"usbrdma.hpp"}
    return set(LAYERS[: LAYERS.index(layer) + 1]) - FORBIDDEN.get(layer, set())


def header_problems(library: Path, header: Path) -> Iterator[str]:
    parts = header.relative_to(library).parts
    layer = parts[0]
    if len(parts) > 1 and layer not in LAYERS:
        yield f"{header}: {layer}/ is not a known layer"
    text = header.read_text()
    opened = re.findall(r"^namespace usbrdma(::inline USBRDMA_ABI)?", text, re.MULTILINE)
    if opened and not (all(opened) and "#include <usbrdma/" in text):
        yield f"{header}: its names are outside the inline namespace of version.hpp"
    for number, line in enumerate(text.splitlines(), 1):
        if not (match := INCLUDE.match(line)):
            continue
        quote, name = match.groups()
        beside = header.parent / name
        target = (beside if quote == '"' and beside.exists() else library.parent / name).resolve()
        if target.is_relative_to(library):
            used = target.relative_to(library).parts[0]
            if used != "version.hpp" and used not in allowed_for(layer):
                yield f"{header}:{number}: {layer} may not include from {used}"
        elif CONFINED.get(re.split(r"[./]", name)[0], layer) != layer:
            yield f"{header}:{number}: {layer} may not depend on <{name}>"


def problems(root: Path) -> Iterator[str]:
    library = root / "include/usbrdma"
    for header in sorted(library.rglob("*.[hi]pp")):
        yield from header_problems(library, header)
    for source in sorted([*root.glob("apps/**/*.[ch]pp"), *root.glob("examples/**/*.[ch]pp"), *root.glob("python/**/*.[ch]pp")]):
        for number, line in enumerate(source.read_text().splitlines(), 1):
            if re.search(r"\b(ur|usbrdma)::(\w+::)*detail\b", line):
                yield f"{source}:{number}: uses a name that is not public"


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path.cwd().resolve())) or None)
