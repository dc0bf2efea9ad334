"""`python -m jaxmle`."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from jaxmle import models
from jaxmle.__main__ import count_failures, draw_uniform_starts, main, simulate_study

UNIFORM_LABELS = ["1 uniform", "3 uniform", "10 uniform", "50 uniform", "100 uniform"]
DEFAULT_LABELS = ["default, fit()", "default, compare()"]
MAX_LINE_COUNT, MAX_LINE_WIDTH = 30, 100


def parse_table(output):
    rows = re.findall(r"^(\S.*?) {2,}(\d+) +(\d+) +(\d+)$", output, re.MULTILINE)
    return pd.DataFrame(rows, columns=["starts", "worse", "missed", "unconverged"]).set_index("starts").astype(int)


def assert_fits_on_one_screen(output):
    lines = output.splitlines()
    assert len(lines) <= MAX_LINE_COUNT
    assert max(map(len, lines)) <= MAX_LINE_WIDTH
    assert output.replace("\n", "").isprintable()


def get_error_message(argv, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(argv)
    assert exit_info.value.code == 2
    return capsys.readouterr().err


@pytest.fixture(scope="module")
def default_run():
    """Run the command in a subprocess, so that warnings and progress bars reach its stderr."""
    return subprocess.run(
        [sys.executable, "-m", "jaxmle"], cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True
    )


@pytest.mark.slow
def test_default_run_prints_one_screen_and_nothing_to_stderr(default_run):
    assert default_run.stderr == ""
    assert_fits_on_one_screen(default_run.stdout)
    assert "Number of subjects, out of 200:" in default_run.stdout
    assert "on the native back end" in default_run.stdout
    assert list(parse_table(default_run.stdout).index) == UNIFORM_LABELS + DEFAULT_LABELS


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["worse", "missed"])
def test_failures_decrease_with_start_count_and_are_absent_by_default(default_run, failure):
    counts = parse_table(default_run.stdout)[failure]
    assert counts["1 uniform"] > counts["3 uniform"] > counts["10 uniform"] >= counts["100 uniform"]
    assert counts[DEFAULT_LABELS].tolist() == [0, 0]


@pytest.mark.slow
def test_data_option_fits_each_data_set_and_counts_a_failed_fit_without_warning(tmp_path, capsys):
    trials = simulate_study(4)
    trials = trials.assign(person=(trials.subject + 1) // 2, condition=trials.subject % 2)
    trials.loc[trials.subject == 1, "choice"] = np.nan
    trials.drop(columns="subject").to_csv(tmp_path / "trials.csv", index=False)
    main(["--data", str(tmp_path / "trials.csv"), "--by", "person", "condition"])
    output, error_output = capsys.readouterr()
    assert error_output == ""
    assert_fits_on_one_screen(output)
    assert "800 trials, from trials.csv" in output
    assert "data sets (by person, condition), out of 4:" in output
    assert parse_table(output).unconverged.min() == 1


def test_uniform_starts_are_within_bounds_nested_and_distinct_between_subjects():
    model = models.abcd_models()["hybrid"]
    starts = draw_uniform_starts(model, pd.Index([7, 9], name="subject"), seed=0)
    assert starts[100].c.is_unique
    for name, param in model.params.items():
        assert starts[100][name].between(param.lower, param.upper).all()
    for count, frame in starts.items():
        assert frame.index.value_counts().to_dict() == {7: count, 9: count}
        pd.testing.assert_frame_equal(frame, starts[100].groupby("subject").head(count))


def test_failure_counts_follow_their_definitions():
    def make_fit(*loglik):
        return SimpleNamespace(loglik=np.array(loglik), status=np.where(np.isnan(loglik), "failed", "converged"))

    decay_fit = make_fit(-10, -10, -10, -10, np.nan)
    fits_by_method = {
        "first": {"hybrid": make_fit(-11, -9, -10.0005, -8, np.nan), "decay": decay_fit},
        "second": {"hybrid": make_fit(-10, -8, -10, -9, -5), "decay": decay_fit},
    }
    assert count_failures(fits_by_method).to_dict("list") == {
        "worse than nested": [1, 0],
        "maximum missed": [2, 1],
        "not converged": [1, 1],
    }


@pytest.mark.parametrize(
    ("contents", "expected_message"),
    [
        (None, r"Cannot read --data '.*trials\.csv' as a CSV file: No such file"),
        ("", r"Cannot read --data '.*trials\.csv' as a CSV file"),
        ("id,train,option1,option2,choice,reward\n", r"lack the columns \['subject'\], named by --by.*'id'"),
        ("subject,option1,option2,choice\n", r"lack the columns \['train', 'reward'\], required by the ABCD task"),
    ],
    ids=["missing file", "empty file", "missing key column", "missing trial columns"],
)
def test_invalid_data_file_exits_with_message(tmp_path, capsys, contents, expected_message):
    path = tmp_path / "trials.csv"
    if contents is not None:
        path.write_text(contents)
    assert re.search(expected_message, get_error_message(["--data", str(path)], capsys))


@pytest.mark.parametrize(
    ("argv", "expected_message"),
    [(["--subjects", "0"], "--subjects must be positive, not 0"), (["--seed", "-1"], "--seed must be nonnegative")],
)
def test_invalid_option_exits_with_message(capsys, argv, expected_message):
    assert expected_message in get_error_message(argv, capsys)
