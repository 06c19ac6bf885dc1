"""Draw the README's picture from the demo's result: python scripts/draw_modes.py RESULT PICTURE.png"""

import sys

from matplotlib.figure import Figure

import pipeline


def main(result: str, picture: str) -> None:
    plot = pipeline.load(result).plot
    figure = Figure(figsize=(11, 5.4), layout="constrained")
    for mode, (left, right) in enumerate(figure.subplots(3, 2, width_ratios=(5, 2)), 1):
        plot.components(mode, ax=left)
        plot.series(mode, ax=right).set(title="", xlabel="")
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
