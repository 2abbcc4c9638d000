"""What a fit says of one effect: its variance, and each of its levels."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from vebpm_py._common.arrays import Numbers
from vebpm_py._common.display import Printable, number
from vebpm_py._data.groups import Grouping
from vebpm_py._model.model import variance_name
from vebpm_py._posterior.base import Posterior
from vebpm_py._posterior.fitted import Fitted
from vebpm_py._results.uncertainty import OverdispersionTest

if TYPE_CHECKING:
    from vebpm_py._results.exact_fit import ExactFit
    from vebpm_py._results.fits import Fit


@dataclass(frozen=True, eq=False, repr=False)
class FittedEffect(Printable):
    """An entry of ``fit.effects``. For a matrix, each field gains a last axis of columns.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> site = vb.Groups(list("bbaacc"))
    >>> vb.fit_variational([1, 2, 9, 14, 30, 21], effects={"site": site}).effects["site"].levels
    ['a', 'b', 'c']
    """

    _fit: "Fit"
    name: Any

    @property
    def _groups(self) -> Grouping:
        assert self._fit._model.design.groups is not None
        return self._fit._model.design.groups

    @property
    def _index(self) -> int:
        return self._fit._model.names.index(variance_name(self.name))

    @property
    def var(self) -> Numbers:
        """The variance of the levels' effects."""
        fit = self._fit
        held = fit._model.held.get(variance_name(self.name))
        found = fit._model.estimates(fit._solution.theta)[:, self._index]
        return fit._per_column(found if held is None else np.broadcast_to(held, found.shape))

    @property
    def levels(self) -> list[Any]:
        """The labels: sorted, or in a categorical's own order."""
        return self._groups.levels.tolist()  # type: ignore[no-any-return]

    @cached_property
    def posterior(self) -> Posterior:
        """The distribution of each level's effect. An exact fit's averages over the parameters."""
        return self._of(self._fit._fitted)

    @cached_property
    def plug_in_posterior(self) -> Posterior:
        """The same under the estimates alone, as if they were known."""
        return self._of(self._fit._plugged_in)

    def _of(self, fitted: Fitted) -> Posterior:
        shape = len(self._groups.levels), *self._fit.shape[1:]
        return fitted.of_levels(shape, self._fit._solver.data.counts.workers)

    def to_frame(self, level: float = 0.95, above: Numbers = None) -> Any:
        """Return the `posterior` as a pandas data frame, indexed by the levels.

        Parameters
        ----------
        level : float
            Of the interval, from `low` to `high`.
        above : float, optional
            Add `prob_above`, the probability that the `rate_ratio` exceeds this.

        Returns
        -------
        DataFrame
            It also has each effect's `mean` and `sd`. The `rate_ratio` is exp(mean), with the
            interval's ends beside it.
        """
        import pandas as pd

        index, posterior = self._groups.levels.rename(self.name), self.posterior.compute()
        if len(posterior.shape) == 2:
            index = pd.MultiIndex.from_product(
                [index, self._fit.column_names], names=[self.name, "column"]
            )
        low, high = posterior.interval(level)
        fields = {"mean": posterior.mean, "sd": posterior.sd, "low": low, "high": high}
        ratios = np.exp([posterior.mean, low, high])
        fields |= zip(("rate_ratio", "rate_ratio_low", "rate_ratio_high"), ratios, strict=True)
        if above is not None:
            fields["prob_above"] = posterior._prob_above(above)
        return pd.DataFrame({name: np.ravel(values) for name, values in fields.items()}, index)

    def __repr__(self) -> str:
        columns = self._fit.shape[1:]
        found = f"in {columns[0]:,} columns" if columns else f"with var {number(self.var)}"
        return f"Effect of {len(self._groups.levels):,} levels of {self.name} {found}"


@dataclass(frozen=True, eq=False)
class EffectErrors:
    """The standard error of an effect's variance; NaN if that is 0, held or not converged.

    Examples
    --------
    >>> EffectErrors(var=0.25).var
    0.25
    """

    var: Numbers


@dataclass(frozen=True, eq=False, repr=False)
class ExactEffect(FittedEffect):
    """A `FittedEffect` of an exact fit, with the uncertainty of its variance.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> fit = vb.fit_exact([1, 2, 9, 14, 30, 21], effects={"site": vb.Groups(list("aabbcc"))})
    >>> fit.effects["site"].test().pvalue < 0.05
    True
    """

    _fit: "ExactFit"

    @property
    def standard_error(self) -> EffectErrors:
        """From the observed information."""
        return EffectErrors(self._fit._per_column(self._fit._errors_by_name[:, self._index]))

    def confidence_interval(self, level: float = 0.95) -> Numbers:
        """Return the profile-likelihood interval of `var` at this level, as (low, high)."""
        return self._fit.confidence_interval(level).effects[self.name]

    def test(self) -> OverdispersionTest:
        """Test that the levels do not differ, which is `var` = 0, by the likelihood ratio."""
        return self._fit._test_variance(variance_name(self.name))
