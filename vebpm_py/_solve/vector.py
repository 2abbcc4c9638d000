"""One vector, ready to be solved, and its posterior."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from vebpm_py._common.arrays import Booleans, Derived, Floats, Numbers
from vebpm_py._data.design import NO_CODING, Coding, Design
from vebpm_py._data.identifiability import scaling_of
from vebpm_py._data.inputs import VectorSource
from vebpm_py._data.summary import Summary, summarise
from vebpm_py._data.vector import Counts
from vebpm_py._posterior.base import Posterior
from vebpm_py._posterior.blocks import DaskPosterior
from vebpm_py._posterior.censored import CensoredPosterior
from vebpm_py._posterior.exact import ExactPosterior
from vebpm_py._posterior.gaussian import VariationalPosterior
from vebpm_py._posterior.observations import Observations
from vebpm_py._solve.search import Search
from vebpm_py._solve.solution import (
    NO_SCALING,
    Effort,
    Solution,
)
from vebpm_py._solve.tails import NO_TAILS, Tails, read_tails


@dataclass(frozen=True, eq=False)
class VectorProblem:
    """A summarised vector, which can be solved again with other parameters held."""

    source: VectorSource
    summary: Summary
    effort: Effort
    coding: Coding = NO_CODING
    scaling: Floats = field(default_factory=lambda: NO_SCALING)
    tails: Tails = NO_TAILS
    recorded: Counts | None = None
    """Counts that are not in Dask, with their own weights: `source` gives censored rows none."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.source.size,)

    def solve(
        self, exact: bool, held: Floats, start: Floats | None = None, only: Booleans | bool = True
    ) -> Solution:
        """Maximise over the parameters that are NaN in `held`, which has one row.

        `only` chooses among the columns of a matrix, and has no effect here.
        """
        search = partial(
            Search,
            self.source,
            self.summary,
            self.tails,
            exact=exact,
            effort=self.effort,
        )
        if not self.scaling.size:
            return search(self.scaling, held=held).run(start)
        # Centring mixes the mean with the coefficients, so a held mean rules it out.
        centre, scale = self.scaling[0] * np.isnan(held[0, 0]), self.scaling[1]
        to_scaled = np.diag([1, *1 / scale, 1])
        to_scaled[0, 1:-1] = centre
        start = None if start is None else np.nan_to_num(start, neginf=0) @ to_scaled.T
        found = search(np.array([centre, scale]), held=held * to_scaled.diagonal()).run(start)
        theta = found.theta / to_scaled.diagonal()
        theta[:, 0] -= theta[:, 1:-1] @ centre
        return replace(found, theta=theta, basis=np.linalg.inv(to_scaled)[None])

    def model(self, theta: Floats) -> Observations:
        """Return the rows of a vector that is not in Dask, under the prior at theta."""
        counts = self.source
        assert isinstance(counts, Counts)
        mean: Any = np.asarray(theta[0])
        if counts.design.size:
            mean = Derived(counts.size, partial(_prior_means, counts.design, theta))
        return Observations(counts.x, counts.log_s, mean, np.asarray(theta[-1]), counts.workers)

    def posterior(self, exact: bool, solution: Solution) -> Posterior:
        (theta,) = solution.theta
        kind = ExactPosterior if exact else VariationalPosterior
        if not isinstance(self.source, Counts):
            source = self.source
            return DaskPosterior(kind, source.x, source.s, source.weights, theta[0], theta[-1])
        if self.tails.censored is not None:
            return CensoredPosterior(self.model(theta), self.tails.censored)
        return kind(self.model(theta))


def vector_problem(
    source: VectorSource,
    effort: Effort,
    design: Design | None = None,
    intercept: bool = True,
    zero_truncated: bool = False,
    censored: Numbers = None,
) -> VectorProblem:
    """Summarise a vector. Covariates, truncation and censoring need it in memory."""
    if not isinstance(source, Counts):
        return VectorProblem(source, summarise(source), effort)
    coding, scales, tails, observed = NO_CODING, NO_SCALING, NO_TAILS, source
    if design:
        observed = source = source.with_design(design)
        coding, scales = design.coding, scaling_of(source, design.coding, intercept)
    if zero_truncated or censored is not None:
        observed, tails = read_tails(source, zero_truncated, censored)
    return VectorProblem(observed, summarise(observed), effort, coding, scales, tails, source)


def _prior_means(design: Floats, theta: Floats, key: Any) -> Floats:
    return theta[0] + np.einsum("...k,k->...", design[key], theta[1:-1])  # type: ignore[no-any-return]
