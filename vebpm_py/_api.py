"""The public names, which `vebpm_py` loads at first use."""

from vebpm_py.data.checks import BadValueError
from vebpm_py.distribution import PoissonLogNormal
from vebpm_py.fitting.mixture import MixtureFit, fit_mixture
from vebpm_py.fitting.normal import fit_exact, fit_variational
from vebpm_py.fitting.results import ExactFit, Fit, VariationalFit
from vebpm_py.fitting.status import FitWarning, Status
from vebpm_py.posterior.base import Posterior
from vebpm_py.posterior.exact import ExactPosterior, exact_posterior
from vebpm_py.posterior.gaussian import (
    GaussianPosterior,
    VariationalPosterior,
    variational_posterior,
)
from vebpm_py.posterior.mixture import MixturePosterior
from vebpm_py.priors import MixturePrior, Prior

__all__ = [
    "BadValueError",
    "ExactFit",
    "ExactPosterior",
    "Fit",
    "FitWarning",
    "GaussianPosterior",
    "MixtureFit",
    "MixturePosterior",
    "MixturePrior",
    "PoissonLogNormal",
    "Posterior",
    "Prior",
    "Status",
    "VariationalFit",
    "VariationalPosterior",
    "exact_posterior",
    "fit_exact",
    "fit_mixture",
    "fit_variational",
    "variational_posterior",
]
