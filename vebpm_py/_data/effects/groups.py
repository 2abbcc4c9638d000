"""Independent levels, each with an intercept or slopes that may be correlated."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from vebpm_py._common.arrays import Floats, Integers, Numbers
from vebpm_py._common.workers import SERIAL
from vebpm_py._data.checks import Policy
from vebpm_py._data.design import Design, read_design
from vebpm_py._data.effects.effect import Effect, Given, Parameter, read_labels
from vebpm_py._data.errors import BadValueError

MAX_WIDTH = 6


@dataclass(frozen=True, eq=False)
class Groups(Given):
    """An effect that the rows of each group share: b ~ N(0, var), added to their mu.

    Parameters
    ----------
    labels : array_like
        Each row's group, as text, numbers, dates or a categorical.
    slopes : array_like or data frame, optional
        Numbers whose coefficients vary by group, correlated with each other and the intercept.
        Give them as covariates too, unless their average coefficient is 0.
    intercept : bool
        If false, the groups differ only in their slopes.
    var : float, optional
        Hold the groups' variance at this value, or for a matrix at one value per column.

    Examples
    --------
    >>> import vebpm_py as vb
    >>> site = vb.Groups(["a", "a", "b", "b", "c", "c"])
    >>> round(vb.fit_exact([1, 2, 9, 14, 30, 21], effects={"site": site}).effects["site"].var, 2)
    1.25
    """

    labels: Numbers
    slopes: Numbers = None
    intercept: bool = True
    var: Numbers = None

    @property
    def _by_row(self) -> dict[str, Any]:
        return {"labels": self.labels, "slopes": self.slopes}

    def _held(self, name: Any) -> dict[str, Numbers]:
        return {f"var[{name}]": self.var}

    def _read(
        self, name: Any, rows: int | None, policy: Policy, fitted: Design | None = None
    ) -> "Grouping":
        levels, codes, labelled = read_labels(name, self.labels, rows, policy)
        if self.slopes is None:
            if not self.intercept:
                raise ValueError(f"effects[{name!r}] has neither an intercept nor slopes")
            return Grouping(name, levels, codes, labelled)
        try:
            slopes = read_design(self.slopes, codes.size, policy, SERIAL, fitted)
        except BadValueError as error:
            raise replace(error, argument="slopes") from None
        except ValueError as error:
            raise ValueError(
                f"effects[{name!r}]: {error}".replace("covariates", "slopes")
            ) from None
        if slopes.coding.categories or len(slopes.values) + self.intercept > MAX_WIDTH:
            raise ValueError(
                f"the slopes of effects[{name!r}] must be numbers, "
                f"and at most {MAX_WIDTH} with the intercept"
            )
        centred = self.intercept and self.var is None  # A held variance is that where slopes are 0.
        return Grouping(
            name, levels, codes, labelled & slopes.counted, slopes, self.intercept, centred
        )


@dataclass(frozen=True, eq=False)
class Grouping(Effect):
    """Its parameters are the sds of standardised coefficients, then their correlations' angles."""

    slopes: Design | None = None
    intercept: bool = True
    centred: bool = False
    units: Floats | None = None
    """Each slope's centre and scale."""

    @property
    def terms(self) -> list[Any]:
        return ["intercept"] * self.intercept + list(
            self.slopes.coding.numbers if self.slopes else ()
        )

    @property
    def is_plain(self) -> bool:
        return self.slopes is None

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        name, terms, width = self.name, self.terms, self.width
        sds = [Parameter(f"var[{name}]", alone=not self.centred)]
        sds += [Parameter(f"var[{name}:{term}]") for term in terms[1:]]
        # These powers make the prior uniform over correlation matrices.
        return *sds, *(
            Parameter(
                f"cor[{name}:{terms[b]},{terms[a]}]", int(width - 1 - b), not (self.centred or b)
            )
            for a, b in zip(*np.tril_indices(width, -1), strict=True)
        )

    @property
    def values(self) -> Floats:
        if self.slopes is None or self.units is None:
            return super().values
        slopes = (self.slopes.values - self.units[0, :, None]) / self.units[1, :, None]
        return np.vstack([np.ones((int(self.intercept), self.codes.size)), slopes])

    @property
    def to_user(self) -> Floats:
        matrix = np.eye(self.width)
        if self.units is not None:
            matrix[0, self.intercept :] -= self.units[0]
            matrix[:, self.intercept :] /= self.units[1]
        return matrix

    @property
    def links(self) -> tuple[Integers, Integers]:
        return np.arange(self.size), np.arange(self.size)

    def precision(self, theta: Any) -> Floats:
        return np.ones(self.size)

    def mixing(self, theta: Any) -> Any:
        """Row a is an sd times a unit vector, which a angles give."""
        matrix, place = (
            np.zeros((*theta.shape[:-1], self.width, self.width), theta.dtype),
            self.width,
        )
        for a in range(self.width):
            rest = theta[..., a]
            for b in range(a):
                matrix[..., a, b], rest = (
                    rest * np.cos(theta[..., place]),
                    rest * np.sin(theta[..., place]),
                )
                place += 1
            matrix[..., a, a] = rest
        return matrix

    @np.errstate(invalid="ignore", divide="ignore")
    def estimates(self, theta: Any) -> Any:
        covariance, (a, b) = self.covariance(theta), np.tril_indices(self.width, -1)
        var = covariance.diagonal(axis1=-2, axis2=-1)
        return np.concatenate([var, covariance[..., a, b] / np.sqrt(var[..., a] * var[..., b])], -1)

    def tidied(self, theta: Floats) -> Floats:
        """A sine's sign carries on along its row, so the angles come from the rows again."""
        rows = self.mixing(np.append(np.ones(self.width), theta[self.width :]))
        rows *= np.where(rows.diagonal() < 0, -1, 1)
        pairs = zip(*np.tril_indices(self.width, -1), strict=True)
        angles = [np.arctan2(np.linalg.norm(rows[a, b + 1 :]), rows[a, b]) for a, b in pairs]
        return np.append(theta[: self.width], angles)

    def held_theta(self, k: int, value: Floats) -> Floats:
        return np.sqrt(value) / self.to_user[k, k] if k < self.width else np.arccos(value)

    def for_rows(self, weight: Floats) -> Self:
        if self.slopes is None:
            return self
        centre = np.average(self.slopes.values, 1, weight) * self.centred
        scale = np.sqrt(np.average((self.slopes.values - centre[:, None]) ** 2, 1, weight))
        ends = np.ptp(self.slopes.values[:, weight > 0], axis=1)
        if (flat := (ends if self.intercept else scale) == 0).any():
            term = self.terms[self.intercept + flat.argmax()]
            raise ValueError(f"the slope {term!r} of effects[{self.name!r}] is constant; drop it")
        found = replace(self, units=np.array([centre, scale]))
        if np.linalg.matrix_rank(found.values[:, weight > 0], rtol=1e-7) < self.width:
            raise ValueError(f"the slopes of effects[{self.name!r}] are collinear; drop one")
        return found

    def read_new(self, given: Any, policy: Policy) -> Self:
        given = given if isinstance(given, Groups) else Groups(given)
        if (given.slopes is None) != self.is_plain:
            form = "labels alone" if self.is_plain else "Groups(labels, slopes=...)"
            raise ValueError(f"effects[{self.name!r}] of new rows must be {form}, as in the fit")
        new: Any = replace(given, intercept=True)._read(self.name, None, policy, self.slopes)
        return replace(self.for_new(new), slopes=new.slopes)

    def at_levels(self, given: Any, policy: Policy) -> Self:
        labels = given.labels if isinstance(given, Groups) else given
        new: Any = Groups(labels)._read(self.name, None, policy)
        return self.for_new(new)

    def unknown(self, rows: int) -> Self:
        if self.slopes is not None:
            raise ValueError(f"new rows need effects={{{self.name!r}: Groups(labels, slopes=...)}}")
        return super().unknown(rows)
