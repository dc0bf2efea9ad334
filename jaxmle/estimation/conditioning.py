"""Maxima that are regular, but whose Hessian is too ill-conditioned for float64.

The intercept and the slope of a line over Unix timestamps have a correlation within 1e-15 of -1, so the smallest
eigenvalue of their Hessian is lost to rounding, and looks like a flat direction. The likelihood itself still shows the
curvature along its eigenvector. In a basis of the eigenvectors, each one standard error long, the Hessian is near the
identity, and Newton's method converges.
"""

import numpy as np

from jaxmle.estimation.optimality import OptimalityCheck
from jaxmle.optimizers.protocol import RunResult
from jaxmle.runtime import Engine
from jaxmle.runtime.objective import PopulationArgs
from jaxmle.specification.link import Link

#: In unit steps along an eigenvector. The last finds an eigenvalue of 1e-24. A much smaller one is what the rounding
#: error of the eigenvector gives along a direction that is truly flat.
DISTANCES = np.logspace(1, 11, 11)
#: In log-likelihood units. A second difference of this size is far above rounding error, and still local.
MIN_SECOND_DIFFERENCE = 1e-2
#: A quadratic's second difference grows 100 times over a decade, to within this factor. Along the tangent of a curved
#: flat direction it grows 10,000 times.
GROWTH_TOLERANCE = 1.5
#: In standard errors. The solvers measure steps relative to a variable's magnitude, so the new ones start at this.
ORIGIN = 16.0
#: The limit on Newton steps. The trust region may have to grow a long way, as the search cannot follow such a valley.
MAX_NEWTON_STEPS = 100


def refine_ill_conditioned(
    engine: Engine, instance_ids: np.ndarray, check: OptimalityCheck
) -> tuple[np.ndarray, RunResult]:
    """Return the rows of `check` whose flat directions prove to be curved, and the strict maximum for each of them."""
    basis, is_curved = _scale_eigenvectors(engine, instance_ids, check)
    rows = np.flatnonzero(is_curved)
    if not rows.size:
        return rows, check.result.get_rows(rows)
    check, basis, new_ids = check.get_rows(rows), basis[rows], np.arange(len(rows))
    origin, is_moving = np.full(check.lower.shape, ORIGIN), basis.any(1)
    never = np.zeros(origin.shape, bool)
    affine_map = PopulationArgs(Link(check.lower, check.upper, never), check.result.x, basis, origin, never)
    lower, upper = np.where(is_moving, -np.inf, origin), np.where(is_moving, np.inf, origin)
    rotated = engine.derive_engine(instance_ids[rows], lower, upper, population=affine_map)
    maxima = rotated.run_newton(new_ids, origin, MAX_NEWTON_STEPS)

    x = check.result.x + np.matvec(basis, maxima.x - origin)
    is_accepted = maxima.optimality.is_strict & ((check.lower <= x) & (x <= check.upper)).all(1)
    optimality = check.result.optimality._replace(
        is_strict=is_accepted, inverse_hessian=basis @ maxima.optimality.inverse_hessian @ basis.mT
    )
    results = check.result._replace(x=x, value=maxima.value, optimality=optimality)
    return rows[is_accepted], results.get_rows(is_accepted)


def _scale_eigenvectors(
    engine: Engine, instance_ids: np.ndarray, check: OptimalityCheck
) -> tuple[np.ndarray, np.ndarray]:
    """Measure the curvature along each uninformative eigenvector by second differences.

    Returns:
        For each point, the matrix whose columns are its eigenvectors on the user's scale, each one standard error long.
        Then whether the point has uninformative eigenvectors, and the likelihood is quadratic along all of them.
    """
    basis = check.eigenvectors * (check.unit_step * check.is_free)[:, :, None]
    has_scales = check.has_exact_hessian & ~(check.is_free & (check.hessian_scale == 0)).any(1)
    rows, columns = np.nonzero(check.is_uninformative & has_scales[:, None])
    steps = DISTANCES[:, None] * basis[rows, None, :, columns]
    points = check.result.x[rows, None, None] + np.stack([steps, -steps], axis=2)
    lower, upper = check.lower[rows, None, None], check.upper[rows, None, None]
    is_inside = ((lower <= points) & (points <= upper)).all((2, 3))
    values = np.full(points.shape[:3], np.nan)
    point_ids = np.repeat(instance_ids[rows[is_inside.nonzero()[0]]], 2)
    values[is_inside] = engine.evaluate_points(point_ids, points[is_inside].reshape(-1, basis.shape[1])).value.reshape(
        -1, 2
    )

    with np.errstate(all="ignore"):
        differences = values.sum(2) - 2 * check.result.value[rows, None]
        index = 1 + (differences[:, 1:] > MIN_SECOND_DIFFERENCE).argmax(1)
        nearer, farther = (differences[np.arange(len(rows)), index + offset] for offset in (-1, 0))
        is_quadratic = (farther > MIN_SECOND_DIFFERENCE) & (
            np.abs(np.log(farther / nearer / 100)) < np.log(GROWTH_TOLERANCE)
        )
    eigenvalues = np.where(check.is_uninformative, np.nan, check.eigenvalues)
    eigenvalues[rows, columns] = np.where(is_quadratic, farther / DISTANCES[index] ** 2, np.nan)
    return basis / np.sqrt(eigenvalues)[:, None], check.is_uninformative.any(1) & np.isfinite(eigenvalues).all(1)
