import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

from click.testing import CliRunner

from pipeline.cli import main


def pca_report(*arguments):
    return CliRunner().invoke(main, ["report", *map(str, arguments)], catch_exceptions=False)


def report_on(result, *options):
    path = result.with_suffix(".html")
    done = pca_report(result, path, *options)
    assert done.exit_code == 0, done.output
    return Page(path.read_text(encoding="utf-8"))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self.tables, self.pictures, self._cell = html, set(), [], {}, None
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        attrs = dict(attrs)
        if tag == "img":
            svg = ElementTree.fromstring(base64.b64decode(attrs["src"].partition(",")[2]))
            self.pictures[attrs["alt"]] = ["".join(each.itertext()) for each in svg.findall(".//{*}text")]
        elif tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self._cell = ""

    def handle_data(self, data):
        if self._cell is not None:
            self._cell += data

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self.tables[-1][-1].append(self._cell)
            self._cell = None
