"""The notebooks run, and print the numbers that their prose relies on."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).resolve().parent.parent / "notebooks").glob("*.ipynb"))

#: What each notebook's prose claims, as code that runs after its last cell.
CLAIMS = {
    "1-likelihood": """
assert outcomes["probability"][[2, 5]].round(3).tolist() == [0.302, 0.026]
assert abs(fit.params["w"] - 0.7) < 1e-6
assert round(comparison.fits["exponential"].loglik - comparison.fits["power"].loglik) == 8
assert round(estimates["power", "least squares"]["w1"], 3) == 1.003
assert min(estimates, key=lambda row: estimates[row]["squared error"]) == ("exponential", "least squares")
""",
    "2-local-maxima": """
assert [round(found["centre"] / 5) for found in results_by_start.values()] == [-1, 0, 1]
assert count_worse_fits(ten_start_fit, best_fit) > count_worse_fits(fits["100 uniform starts"], best_fit)
assert count_worse_fits(ten_start_fit, best_fit) > 2 * count_worse_fits(ten_start_fit, comparison.fits["delta"])
assert count_worse_fits(raised_bound_ten_start_fit, raised_bound_fit) < count_worse_fits(ten_start_fit, best_fit)
assert count_worse_fits(raised_bound_fit, best_fit) > 0
assert np.median(best_fit.params["c"][is_below_bound]) > np.median(raised_bound_fit.params["c"][is_below_bound])
""",
    "3-a-whole-study": """
assert comparison.overview().index[0] == "learner" and comparison.overview()["best_in"]["learner"] > 20
assert recovery.parameters["learner"].summary["correlation"]["alpha"] > 0.7
assert (np.diag(recovery.confusion) > 0.5).all()
assert hierarchical_fit.effects["lower"].item() < -1 < hierarchical_fit.effects["upper"].item() < 0
""",
    "4-pipelines": """
assert (warm_fit.loglik > cold_fit.loglik - 0.001).all()
assert warm_fit.table["n_starts"].sum() < cold_fit.table["n_starts"].sum() / 10
assert abs(influence.sum() - 1) < 1e-4 and abs(first_compound["dose"].iloc[influence.argmax()] - estimate) < 1
assert (image_fit.status == "failed").sum() == 24 and 0.94 < coverage < 0.97
assert search.best_index_ == 0
assert held_out_loglik["network"] > held_out_loglik["sigmoid"] + 1000 and curves["network"].iloc[-1] < 0.1
""",
    "5-regression": """
assert len(households) == 235 and comparison.lr_test("constant sd", "varying sd")["p_value"].item() < 0.001
coefficients = fit.coefficients.set_index("param")
assert coefficients["upper"][mean_elasticity] < min(1, coefficients["lower"][sd_elasticity])
assert spread["constant sd"]["low"] < 0.6 and spread["constant sd"]["high"] > 1.2
assert (abs(spread["varying sd"] - 1) < 0.15).all()
""",
}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_is_valid_and_has_no_outputs(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_without_warnings_and_satisfies_its_claims(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, 4)
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[path.stem]))
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not [output.text for output in outputs if re.search(r"\wWarning: ", output.get("text", ""))]
    assert {"image/png", "text/html"} <= {mime_type for output in outputs for mime_type in output.get("data", {})}
