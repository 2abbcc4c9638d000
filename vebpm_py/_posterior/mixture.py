"""The exact posterior under a mixture of normals."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Floats, Numbers, frozen
from vebpm_py._model.priors import MixturePrior
from vebpm_py._posterior.components import Priors, _MixedPosterior, shape_integrals
from vebpm_py._posterior.observations import Observations, ShapeFunction


class MixturePosterior(_MixedPosterior):
    """The exact posterior of each row under a `MixturePrior`; see `fit_mixture`.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> vb.fit_mixture([5, 4, 6, 5, 3, 5, 7, 4, 60]).posterior.prob_below[-1:].round(3)
    array([0.])
    """

    prior: MixturePrior

    def __init__(self, observations: Observations, prior: MixturePrior) -> None:
        vars(self).update(observations=observations.with_prior(0, 0), prior=prior)

    def __getitem__(self, key: Any) -> "MixturePosterior":
        return MixturePosterior(self.observations[key], self.prior)

    def _priors(self, x: Floats, upper: Floats, log_s: Floats, *extra: Floats) -> Priors:
        prior = self.prior
        return Priors(prior.weights[:, None], prior.means[:, None], prior.variances[:, None])

    def _tables(self) -> Sequence[ShapeFunction]:
        priors = zip(self.prior.means, self.prior.variances, strict=True)
        return [
            self.observations.with_prior(*own).shape_function(shape_integrals) for own in priors
        ]

    @property
    def log_marginal(self) -> Numbers:
        """Each row's log p(x)."""
        return self._summary[2]

    @cached_property
    def prob_above(self) -> Numbers:
        """The probability that mu lies strictly above the prior's centre."""
        return frozen(self.sf(self.prior.centre))

    @cached_property
    def prob_below(self) -> Numbers:
        """The probability that mu lies strictly below the prior's centre."""
        return frozen(self.cdf(np.nextafter(self.prior.centre, -np.inf)))
