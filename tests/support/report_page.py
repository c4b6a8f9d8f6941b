"""Writes and reads the page of `cinch report`."""

from html.parser import HTMLParser
from pathlib import Path

AWKWARD = "<script>alert(1)<script>&amp;\"é'"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.charts = [], [], {}
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append(tag)
        assert not {"src", "href"} & attributes.keys()
        if tag == "svg":
            self.paths = self.charts[attributes["aria-label"]] = []
        elif tag == "path":
            self.paths.append(attributes["d"])

    def handle_data(self, data):
        self.texts.append(data)


def report(cinch, *arguments):
    cinch.run("report", *arguments)
    return Page(Path("report.html").read_text())
