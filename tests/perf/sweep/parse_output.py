"""Prints as JSON what Python's own parsers find in a CSV, HTML or SVG file. Ill-formed UTF-8 or XML is an error."""

import csv
import json
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree


class Markup(HTMLParser):
    def __init__(self):
        super().__init__()
        self.found = {"tags": [], "attributes": [], "text": ""}

    def handle_starttag(self, tag, attrs):
        self.found["tags"].append(tag)
        self.found["attributes"] += [name for name, _ in attrs]

    def handle_data(self, data):
        self.found["text"] += data


def parse_file(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".csv":
        return list(csv.DictReader(text.splitlines(), strict=True))
    if path.suffix == ".svg":
        ElementTree.fromstring(text)
    parser = Markup()
    parser.feed(text)
    return parser.found


if __name__ == "__main__":
    print(json.dumps(parse_file(Path(sys.argv[1]))))
