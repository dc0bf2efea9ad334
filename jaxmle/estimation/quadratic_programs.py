"""Solve many small convex quadratic programs with linear inequality constraints, on the host."""

from contextlib import suppress

import numpy as np
from scipy.optimize import nnls

from jaxmle.specification.bounds import MAX_MAGNITUDE

#: The active set is found with at least this damping, as its rounding error is about machine epsilon over the damping.
MIN_ACTIVE_SET_DAMPING = 1e-6
#: Relative to the largest. A smaller singular value of the active normals shows that they are linearly dependent.
RANK_TOLERANCE = 1e-9


def solve_quadratic_programs(
    hessian: np.ndarray, gradient: np.ndarray, damping: np.ndarray, normals: np.ndarray, slacks: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Minimize each damped quadratic model over the steps with `normals @ step <= slacks`.

    Args:
        hessian: Of shape `(program_count, variable_count, variable_count)`. Negative eigenvalues count as zero.
        gradient: Of shape `(program_count, variable_count)`.
        damping: For each program, the positive multiple of the identity that is added to `hessian`.
        normals: Of shape `(program_count, constraint_count, variable_count)`.
        slacks: Of shape `(program_count, constraint_count)`, and not negative.

    Returns:
        The steps, the decreases of the models, and the Lagrange multipliers.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(hessian)
    eigenvalues, damping = np.maximum(eigenvalues, 0), damping[:, None]
    factors = eigenvectors / np.sqrt(eigenvalues + np.maximum(damping, MIN_ACTIVE_SET_DAMPING))[:, None]
    projections, multipliers = _project_onto_polyhedra(-np.vecmat(gradient, factors), normals @ factors, slacks)
    steps = np.matvec(factors, projections)

    # Correct the rounding error in the active constraints. Then take a Newton step in their null space, with the exact
    # damping, as far as the other constraints allow.
    is_active, model_hessian = multipliers > 0, (eigenvectors * (eigenvalues + damping)[:, None]) @ eigenvectors.mT
    active_normals = normals * is_active[..., None]
    inverse_normals = np.linalg.pinv(active_normals, rtol=RANK_TOLERANCE)
    steps += np.matvec(inverse_normals, np.where(is_active, slacks - np.matvec(normals, steps), 0))
    projector = np.eye(steps.shape[1]) - inverse_normals @ active_normals
    reduced_hessian = projector @ model_hessian @ projector + inverse_normals @ active_normals
    reduced_gradient = np.matvec(projector, gradient + np.matvec(model_hessian, steps))
    directions = -np.matvec(projector @ np.linalg.pinv(reduced_hessian, hermitian=True), reduced_gradient)
    rates, gaps = np.matvec(normals, directions), np.maximum(slacks - np.matvec(normals, steps), 0)
    is_blocking = ~is_active & (rates > gaps)
    steps += directions * np.divide(gaps, rates, out=np.ones_like(gaps), where=is_blocking).min(1, keepdims=True)
    return steps, -np.vecdot(gradient + np.matvec(model_hessian, steps) / 2, steps), multipliers


def _project_onto_polyhedra(
    points: np.ndarray, normals: np.ndarray, slacks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest `z` to each of `points` with `normals @ z <= slacks`, and the constraints' multipliers.

    This is least distance programming (Lawson and Hanson, 1974, chapter 23). `slacks` must not be negative. Where the
    least-squares solver fails, `z` is the point itself.
    """
    lengths = np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1 / MAX_MAGNITUDE)
    norms = np.linalg.norm(normals, axis=2)
    norms[norms == 0] = 1
    # With unit normals and a unit point, the solution is within one of the point, so larger gaps are equivalent.
    gaps = np.minimum((slacks - np.matvec(normals, points)) / (norms * lengths), 2)
    matrices = -np.concatenate([(normals / norms[..., None]).mT, gaps[:, None]], axis=1)
    weights, target = np.zeros_like(gaps), np.eye(matrices.shape[1])[-1]
    for row in np.flatnonzero((gaps < 0).any(1)):
        with suppress(RuntimeError):
            weights[row] = nnls(matrices[row], target)[0]
    multipliers = weights / (1 + np.vecdot(gaps, weights))[:, None] * lengths / norms
    return points - np.vecmat(multipliers, normals), multipliers
