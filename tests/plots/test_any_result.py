import io
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure

import pipeline
from tests.plots.cases import cases, hostile, levels, table

CASES = cases()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.mostly_slow(quick=4)
@pytest.mark.filterwarnings("ignore:The variable .* holds nearly all")
def test_every_plot_draws_something(name):
    data, settings = CASES[name]
    plot, axes = pipeline.fit(data, n_components=2, **settings).plot, Figure().subplots(1, 6)
    for draw, ax in zip((plot.components, plot.series, plot.scores, plot.biplot), axes, strict=False):
        assert draw(ax=ax) is ax
    plot.reconstruction(data, 3, axes=axes[4:])
    assert all(np.isfinite(ax.dataLim.bounds).all() and ax.dataLim.width and ax.dataLim.height for ax in axes)


@pytest.mark.slow
def test_modes_beyond_the_rank_can_be_drawn():
    plot = pipeline.fit(np.outer(np.arange(9.0), [1, 2, 3]), n_components=3, solver="tsqr").plot
    for ax in (plot.scores((2, 3)), plot.scores(3), plot.biplot((2, 3)), plot.scree(log=True)):
        ax.figure.canvas.draw()
        assert np.isfinite(ax.viewLim.bounds).all()
        plt.close(ax.figure)


@pytest.mark.filterwarnings("ignore:Glyph")
def test_labels_are_drawn_as_written():
    plot, figure = pipeline.fit(hostile(), n_components=2).plot, Figure()
    plot.components(ax=figure.add_subplot(121))
    plot.scores(color="group", ax=figure.add_subplot(122))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(image := io.BytesIO(), format="svg")
    drawn = [each.text for each in ElementTree.fromstring(image.getvalue()).findall(".//{*}text")]
    for label in ("$x^$ and $", "_hidden", "\\$5 &  bell", '東京 "quoted"'):
        assert drawn.count(label) == 2  # on the bars and in the legend
    assert any(each.endswith("of variance), $^$<b>") for each in drawn)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda plot: plot.components(0), "from 1 to 2"),
        (lambda plot: plot.scores((1, 3)), "from 1 to 2"),
        (lambda plot: plot.series([]), "from 1 to 2"),
        (lambda plot: plot.biplot([1]), "takes 2 of the modes"),
        (lambda plot: plot.components(variable="Z"), "Did you mean 'z'"),
        (lambda plot: plot.components(at={"levels": 500}), "Did you mean 'level'"),
        (lambda plot: plot.components(at={"level": [500, 200]}), "one entry"),
        (lambda plot: plot.scores(color="tim"), "Did you mean 'time'"),
        (lambda plot: plot.scores(color=[1, 2]), r"the samples have \(30,\)"),
        (lambda plot: plot.scores(color=levels().lat), "along the samples"),
        (lambda plot: plot.scores(color=levels().to_dataset()), "one variable"),
        (lambda plot: plot.series(along="lat"), "numbers or dates of the samples"),
        (lambda plot: plot.reconstruction(levels(), 30), "position below 30"),
        (lambda plot: plot.reconstruction(levels(), {"time.month": 1}), "picks 3"),
    ],
)
@pytest.mark.mostly_slow(quick=5)
def test_a_wrong_request_is_explained_and_leaves_no_figure(ask, message):
    before = plt.get_fignums()
    with pytest.raises(pipeline.PipelineError, match=message):
        ask(pipeline.fit(levels(), n_components=2).plot)
    assert plt.get_fignums() == before


def test_without_scores():
    with pytest.raises(pipeline.PipelineError, match="scores: true"):
        pipeline.fit(table(), scores=False).plot.scores()


def test_a_notebook_shows_names_as_text():
    model = pipeline.fit(hostile(), n_components=2)
    html = model._repr_html_()
    assert "&lt;img src=x" in html and "<img" not in html
    assert f"{float(model.dataset.explained_variance_ratio[1]):.2%}" in html


@pytest.mark.slow
def test_without_matplotlib_a_notebook_works_and_a_plot_says_what_to_install():
    script = """
import sys; sys.modules["matplotlib"] = None
import numpy, pipeline
model = pipeline.fit(numpy.eye(4))
print(model._repr_html_())
model.plot.scree()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, encoding="utf-8")
    assert "3 modes hold 100.0%" in done.stdout
    assert "pip install '.[plots]'" in done.stderr
