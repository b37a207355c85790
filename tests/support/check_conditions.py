#!/usr/bin/env python3
"""Checks that no condition of an if, while, for or switch holds a co_await.

If such a coroutine has no local variable, GCC 12 leaves out its whole body. It then never ends, not
even when cancelled, so no harness can report it.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = ["apps", "bench", "examples", "include", "tests"]

COMMENT_OR_LITERAL = re.compile(r"""//.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""")
STATEMENT = re.compile(r"\b(?:if|while|for|switch) \(")


def parenthesised(text: str, start: int) -> str:
    """The text from `start` to the parenthesis that closes the one just before it."""
    depth = 1
    for at in range(start, len(text)):
        depth += (text[at] == "(") - (text[at] == ")")
        if depth == 0:
            return text[start:at]
    return text[start:]


def problems() -> Iterator[str]:
    for source in sorted(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.[chi]pp")):
        text = COMMENT_OR_LITERAL.sub("", source.read_text())
        for statement in STATEMENT.finditer(text):
            if "co_await" in parenthesised(text, statement.end()):
                line = text.count("\n", 0, statement.start()) + 1
                yield f"{source.relative_to(ROOT)}:{line}: await into a named variable, and test that"


if __name__ == "__main__":
    sys.exit("\n".join(problems()) or None)
