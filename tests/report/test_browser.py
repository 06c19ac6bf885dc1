"""The page in a real browser, with labels that would do harm if they were taken for markup."""

import json
import os
import re
import shutil
import subprocess
from html import unescape

import pytest

import pipeline
from tests.plots.cases import HOSTILE, hostile
from tests.report.pages import report_on

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--allow-file-access-from-files",  # so that the frame below may look into the report
    *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
]
# The report allows no script, so a page around it does the looking.
FRAME = """<!DOCTYPE html><meta charset="utf-8"><pre></pre><script>
function look(frame) {
  const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  document.querySelector("pre").textContent = JSON.stringify({
    title: page.title,
    widths: all("img").map(image => image.naturalWidth),
    cells: all("td").map(cell => cell.textContent),
    active: all("script, [onerror], b").length,
    addresses: all("[src], [href]").map(each => (each.getAttribute("src") ?? each.getAttribute("href")).slice(0, 5)),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  });
}
</script><iframe src="r.html" width="420" onload="look(this)"></iframe>"""


@pytest.fixture
def chromium():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no Chromium on PATH")
    return found


@pytest.mark.slow
def test_the_page_shows_its_pictures_and_keeps_labels_as_text(chromium, tmp_path):
    pipeline.fit(hostile(), n_components=2, output=tmp_path / "r.zarr")
    page = report_on(tmp_path / "r.zarr", "--modes", 1)
    assert {"$x^$ and $", "_hidden", '東京 "quoted"'} <= set(page.pictures["Scores of modes 1 and 2"])

    (tmp_path / "frame.html").write_text(FRAME, encoding="utf-8")
    command = [
        chromium,
        *FLAGS,
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
        (tmp_path / "frame.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    seen = json.loads(unescape(re.search("<pre>(.*?)</pre>", dom)[1]))

    assert seen["title"] == "PCA of r.zarr" and seen["active"] == 0
    assert len(seen["widths"]) == 5 and min(seen["widths"]) > 300
    assert set(HOSTILE) <= set(seen["cells"])
    assert all(each == "data:" or each.startswith("#") for each in seen["addresses"])
    assert seen["overflow"] == 0  # on a phone
