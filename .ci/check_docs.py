#!/usr/bin/env python3
"""Checks that all C++ and Python in the manual is tested, by being an excerpt of a file in examples/,
and that its links lead somewhere.

Indentation and blank lines may differ, and a line `// ...` or `# ...` stands for any number of lines.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

CODE_BLOCK = re.compile(r"^ *```(\S*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)[^)]*\)")


def normalised(code: str) -> str:
    return "".join(f"\n{line.strip()}\n" for line in code.splitlines() if line.strip())


def is_excerpt(block: str, example: str) -> bool:
    position = 0
    for piece in re.split(r"\n(?://|#) \.\.\.\n", normalised(block)):
        position = example.find(piece, position)
        if position < 0:
            return False
        position += len(piece)
    return True


def problems(root: Path) -> Iterator[str]:
    examples = [normalised(path.read_text()) for path in root.glob("examples/**/*.*")]
    for page in sorted([*root.glob("*.md"), *root.glob("docs/**/*.md")]):
        text = page.read_text()
        for block in CODE_BLOCK.finditer(text):
            if block[1] in ("cpp", "c++", "python") and not any(is_excerpt(block[2], one) for one in examples):
                line = text.count("\n", 0, block.start()) + 1
                yield f"{page}:{line}: this code is in no file of examples/"
        for target in LINK.findall(re.sub(r"`[^`\n]*`", "", CODE_BLOCK.sub("", text))):
            if not (page.parent / target).exists():
                yield f"{page}: the link to {target} is broken"


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path("."))) or None)
