#!/usr/bin/env python3
"""Checks relative links and anchors in Markdown files, and the paths of manual pages that other files mention.

scripts/check_links.py FILE...
"""

import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CODE_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)
RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)\s]+)\)")
PAGE_PATH = re.compile(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?")


def read_prose(page: Path) -> str:
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


@functools.cache
def list_anchors(page: Path) -> set[str]:
    """Returns the anchors that GitHub derives from the headings of `page`."""
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in HEADING.findall(read_prose(page))}


def find_broken_links(file: Path) -> Iterator[str]:
    if file.suffix == ".md":
        base_directory, links = file.parent, RELATIVE_LINK.findall(read_prose(file))
    else:
        base_directory, links = ROOT, PAGE_PATH.findall(file.read_text("utf-8", errors="replace"))
    for link in links:
        path, _, anchor = link.partition("#")
        target = base_directory / path if path else file
        if not target.exists():
            yield f"{file}: {link}: no such file"
        elif anchor and anchor not in list_anchors(target):
            yield f"{file}: {link}: no such heading"


if __name__ == "__main__":
    errors = [error for name in sys.argv[1:] for error in find_broken_links(Path(name))]
    sys.exit("\n".join(errors) or None)
