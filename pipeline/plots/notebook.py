"""A result in words and as a table, for a notebook and for the report. Needs no optional library."""

from html import escape
from itertools import accumulate

from pipeline.analysis.modes import headline
from pipeline.store.result import Result

_MOST_ROWS = 20


def verdict(result: Result) -> str:
    outcome = "met" if result.dataset.attrs["converged"] else "MISSED"
    return f"tolerance {result.settings.tolerance:g} {outcome}"


def summary_html(result: Result) -> str:
    dataset = result.dataset
    variances, shares = (dataset[name].to_numpy() for name in ("explained_variance", "explained_variance_ratio"))
    rows = [
        f"<tr><th>{number}</th><td>{variance:.6g}</td><td>{share:.2%}</td><td>{total:.2%}</td><td style='width:10em'>"
        f"<div style='background:#4477aa;height:.8em;width:{share / shares.max():.0%}'></div></td></tr>"
        for number, variance, share, total in zip(
            range(1, _MOST_ROWS + 1), variances, shares, accumulate(shares), strict=False
        )
    ]
    if len(shares) > _MOST_ROWS:
        rows.append(f"<tr><td colspan='5'>and {len(shares) - _MOST_ROWS:,} more</td></tr>")
    understood = "".join(f"<br><i>{escape(name)}:</i> {escape(text)}" for name, text in result.understood)
    facts = [dataset.attrs["solver"], verdict(result), str(result.location or "in memory")]
    # The classes keep a notebook's MathJax from reading a name with dollars as a formula.
    return (
        f"<div class='tex2jax_ignore mathjax_ignore'><p><b>{headline(result)}</b><br>{escape(' · '.join(facts))}"
        f"{understood}</p>"
        "<table><thead><tr><th>mode</th><th>variance</th><th>share</th><th>cumulative</th><th></th></tr></thead>"
        f"<tbody>{''.join(rows)}</tbody></table></div>"
    )
