"""HTML summaries have the same content as text summaries, and escape user-supplied labels."""

from dataclasses import replace
from html.parser import HTMLParser

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import NORMAL, make_ragged_table

import jaxmle as mle
from jaxmle.results.group_keys import GroupKeys
from jaxmle.results.html import Summary, SummaryTable
from jaxmle.results.wording import format_group_count

MARKUP_LABEL = "<img src=x>&amp;$a$"


class SummaryParser(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags, self.words = set(), []
        self.feed(result if isinstance(result, str) else result._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.words += data.split()


@pytest.fixture(scope="module")
def fit():
    table = make_ragged_table().replace({"subject": {"ann": MARKUP_LABEL}})
    table.loc[table.index[table.subject == MARKUP_LABEL][0], "y"] = np.nan
    with pytest.warns(UserWarning, match="1 of 6"):
        return mle.fit(NORMAL, table, by="subject")


def make_recovery():
    true_values = np.linspace(0, 1, 9)
    table = {
        "draw": range(9),
        "param": MARKUP_LABEL,
        "true": true_values,
        "estimate": -true_values,
        "lower": 0.0,
        "upper": 1.0,
    }
    return mle.Recovery(pd.DataFrame(table).assign(status="converged"), 0.95)


def make_model_recovery():
    index = pd.MultiIndex.from_product([[MARKUP_LABEL, "b"], range(2)], names=["simulated", "draw"])
    evidence = pd.DataFrame({MARKUP_LABEL: [0.0, 0, 0, 0], "b": [1.0, 1, 1, 1]}, index)
    return mle.ModelRecovery(evidence, "bic", {MARKUP_LABEL: make_recovery(), "b": make_recovery()})


@pytest.mark.parametrize("result_type", ["fit", "comparison", "recovery", "model recovery"])
def test_html_matches_text_summary_and_escapes_labels(fit, result_type):
    results = {"fit": fit, "comparison": mle.Comparison({MARKUP_LABEL: fit, "b": fit}), "recovery": make_recovery()}
    result = results.get(result_type) or make_model_recovery()
    parsed = SummaryParser(result)
    assert "table" in parsed.tags and parsed.tags <= {"div", "table", "tr", "th", "td", "br"}
    assert MARKUP_LABEL in " ".join(parsed.words)
    assert sorted(word for word in parsed.words if word != "\\") == sorted(w for w in repr(result).split() if w != "!")


def test_warnings_precede_the_estimates(fit):
    html = fit._repr_html_()
    assert html.index("failed") < html.index("<table")


def test_summary_length_does_not_grow_with_group_count(fit):
    row_indices, index = np.arange(100_000) % 6, pd.RangeIndex(100_000, name="subject")
    by_group = fit.arrays._replace(secondary_maxima=None, error_messages=None)
    arrays = jax.tree.map(lambda array: array[row_indices], by_group)
    arrays = arrays._replace(secondary_maxima=fit.arrays.secondary_maxima, error_messages=fit.arrays.error_messages)
    large_fit = replace(fit, arrays=arrays, group_keys=GroupKeys.from_index(index, ("subject",)))
    assert "16,667 subjects" in large_fit._repr_html_()
    assert len(large_fit._repr_html_()) < len(fit._repr_html_()) + 100
    assert len(SummaryParser(mle.Comparison({"a": large_fit, "b": large_fit})).words) < 200


def test_long_table_is_truncated_in_text_and_html():
    summary = Summary("title", [], [SummaryTable(pd.DataFrame({"x": np.arange(1000) + 0.5}))])
    for rendered in (summary.render_text(), summary.render_html()):
        assert "19.5" in rendered and "20.5" not in rendered and "980 more" in rendered


@pytest.mark.slow
def test_hierarchical_html_matches_text_summary_and_escapes_labels():
    table = make_ragged_table().assign(**{MARKUP_LABEL: lambda d: d.subject.isin(["ann", "bo", "cy"]) * 1.0})
    population = mle.fit_hierarchical(
        NORMAL, table, "subject", shared="sd", covariates={"mu": MARKUP_LABEL}, quadrature=1
    )
    parsed = SummaryParser(population)
    assert "img" not in parsed.tags and MARKUP_LABEL in " ".join(parsed.words)
    assert sorted(parsed.words) == sorted(word for word in repr(population).split() if word != "!")


@pytest.mark.parametrize(
    ("by", "count", "expected"),
    [
        (["subject"], 40, "40 subjects"),
        (["subject"], 1, "1 subject"),
        (["city"], 2, "2 cities"),
        (["batch"], 1200, "1,200 batches"),
        (["species"], 3, "3 species"),
        (["g"], 3, "3 groups by g"),
        ([0], 3, "3 groups by 0"),
        (["site", "year"], 6, "6 site-year combinations"),
    ],
)
def test_group_count_names_the_key_column(by, count, expected):
    assert format_group_count(by, count) == expected
