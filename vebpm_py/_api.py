"""The public names, which `vebpm_py` loads at first use."""

from vebpm_py.checking.checker import check
from vebpm_py.checking.divergence import Divergences, divergences
from vebpm_py.checking.goodness import GoodnessOfFit, goodness_of_fit
from vebpm_py.checking.path import TrickKL, poisson_trick_kl
from vebpm_py.checking.reports import ColumnsReport, Report
from vebpm_py.checking.trick import TrickEstimate, poisson_trick, poisson_trick_variance
from vebpm_py.data.checks import BadValueError
from vebpm_py.distribution import PoissonLogNormal
from vebpm_py.fitting.exact_result import ExactFit
from vebpm_py.fitting.mixture import MixtureFit, fit_mixture
from vebpm_py.fitting.normal import fit_exact, fit_variational
from vebpm_py.fitting.results import Fit, VariationalFit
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
    "ColumnsReport",
    "Divergences",
    "ExactFit",
    "ExactPosterior",
    "Fit",
    "FitWarning",
    "GaussianPosterior",
    "GoodnessOfFit",
    "MixtureFit",
    "MixturePosterior",
    "MixturePrior",
    "PoissonLogNormal",
    "Posterior",
    "Prior",
    "Report",
    "Status",
    "TrickEstimate",
    "TrickKL",
    "VariationalFit",
    "VariationalPosterior",
    "check",
    "divergences",
    "exact_posterior",
    "fit_exact",
    "fit_mixture",
    "fit_variational",
    "goodness_of_fit",
    "poisson_trick",
    "poisson_trick_kl",
    "poisson_trick_variance",
    "variational_posterior",
]
