"""The constants that a problem states: by formula for the built-in ones, or through its `constants(x)` method."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from psgd.problems.least_squares import LeastSquares, mean_outer_product, solve
from psgd.problems.linear_model import LinearModel
from psgd.problems.logistic import Logistic, PlainLogistic
from psgd.problems.quadratic import Quadratic
from psgd.theorems.eigenvalues import by_lanczos
from psgd.theorems.smg import kl_constant_of_strong_convexity

_MOST_DENSE_DIMENSION = 2000
_FEWEST_FOR_LANCZOS = 32


def stated_constants(problem: Any, x: np.ndarray) -> Mapping[str, Any]:
    """For a run that starts at `x`. A subclass of a built-in problem gets no formula, as its terms may be others."""
    if callable(getattr(problem, "constants", None)):
        return problem.constants(x)
    formulas = _FORMULAS.get(type(problem))
    return formulas(problem, x) if formulas else {}


def _quadratic(problem: Quadratic, x: np.ndarray) -> dict[str, Any]:
    curvatures = problem.eigenvalues
    gradient, variance = curvatures * x, len(curvatures) * problem.noise**2
    return {
        **dict.fromkeys(("smoothness", "coordinate_smoothness", "sample_smoothness"), curvatures.max()),
        **dict.fromkeys(("gap", "sample_gap"), gradient @ x / 2),
        **dict.fromkeys(("variance", "growth_offset"), variance),
        **_strongly_convex(curvatures.min()),
        "initial_grad_norm": np.linalg.norm(gradient),
        "growth_factor": 1.0,
        "finite_sum": not variance,
        "coercive": True,
    }


def _logistic(problem: Logistic, x: np.ndarray) -> dict[str, Any]:
    """The loss's derivative lies within ±1, and the penalty is the same in every term, so σ² = mean |a|²."""
    variance = problem.squared_row_norms().mean()
    # The penalty is bounded, so the loss stays bounded along a feature that never opposes the labels.
    signs = problem.features.sign() if hasattr(problem.features, "sign") else np.sign(problem.features)
    one_sided = np.abs(problem.labels @ signs) == np.ones(problem.samples) @ abs(signs)
    coercive = False if one_sided.any() or problem.samples <= problem.dimension else None
    growth = {"growth_factor": 1.0, "growth_offset": variance}
    return _linear(problem, x) | growth | {"variance": variance, "coercive": coercive}


def _least_squares(problem: LeastSquares, x: np.ndarray) -> dict[str, Any]:
    """Every row lies in the range of H, so where H is singular its pseudoinverse serves."""
    constants = _linear(problem, x) | {"bounded_variance": False}
    if problem.dimension > _MOST_DENSE_DIMENSION:
        return constants | {"coercive": False if problem.samples < problem.dimension else None}
    features, norms = problem.features, problem.squared_row_norms()
    curvatures, axes, minimiser = solve(features, problem.labels)
    squared_errors = np.square(features @ minimiser - problem.labels)
    # s₁ = 2 λ_max(H⁻¹ Q H⁻¹) with Q = mean |a|² a aᵀ. The longest row's norm is moved across to prevent overflow.
    inverse = axes * (np.sqrt(norms.max()) / curvatures)
    growth = inverse.T @ mean_outer_product(features, norms / norms.max()) @ inverse
    return constants | {
        **_strongly_convex(curvatures[0]),
        "gap": np.square(features @ (x - minimiser)).mean() / 2,
        "growth_factor": 2 * np.linalg.eigvalsh(growth)[-1],
        "growth_offset": 2 * (norms * squared_errors).mean(),
        "coercive": len(curvatures) == problem.dimension,
    }


def _linear(problem: LinearModel, x: np.ndarray) -> dict[str, Any]:
    """No term is negative, so the first loss bounds both gaps."""
    features, gradient = problem.features, np.empty(problem.dimension)
    loss = problem.gradient(x, np.arange(problem.samples), np.random.default_rng(0), gradient)
    if isinstance(features, np.ndarray):
        columns = np.einsum("ij,ij->j", features, features)
    else:
        columns = np.ones(problem.samples) @ features.power(2)
    sizes = {
        "smoothness": _largest_curvature(features),
        "coordinate_smoothness": columns.max() / problem.samples,
        "sample_smoothness": problem.squared_row_norms().max(),
    }
    smoothness = {name: problem.loss_curvature * size + problem.penalty_curvature for name, size in sizes.items()}
    start = {"gap": loss, "sample_gap": loss, "initial_grad_norm": np.linalg.norm(gradient)}
    return smoothness | start | {"finite_sum": True}


def _largest_curvature(features: Any) -> float:
    """λ_max of mean a aᵀ, without forming a large matrix."""
    samples, dimension = features.shape
    if dimension < _FEWEST_FOR_LANCZOS:
        return np.linalg.eigvalsh(mean_outer_product(features))[-1]
    # A Aᵀ has the same eigenvalue, and Lanczos keeps twenty vectors of the side that it works on.
    tall = features.T if _FEWEST_FOR_LANCZOS <= samples < dimension else features
    start = np.random.default_rng(0).standard_normal(tall.shape[1])
    return by_lanczos(lambda vector: (tall @ vector / samples) @ tall, start)


def _strongly_convex(least_curvature: float) -> dict[str, float]:
    return {"kl_exponent": 0.5, "kl_constant": kl_constant_of_strong_convexity(least_curvature)}


_FORMULAS: dict[type, Callable[[Any, np.ndarray], dict[str, Any]]] = {
    Quadratic: _quadratic,
    Logistic: _logistic,
    PlainLogistic: _logistic,
    LeastSquares: _least_squares,
}
