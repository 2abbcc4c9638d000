import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import vebpm_py as vb
from tests.support import A
from validation.simulate import counts
from vebpm_py import plots


@pytest.mark.filterwarnings("ignore::vebpm_py.FitWarning")
@pytest.mark.parametrize("data", [(A,), ([2, 3, 3, 4],), ([0, 0],), counts(300_000, -2, 2)])
def test_every_plot_draws_on_the_given_axes_with_few_points(data):
    fit, figure = vb.fit_variational(*data), Figure()
    jobs = [(plot, fit) for plot in (plots.profile, plots.shrinkage, plots.trace, plots.prior)]
    jobs.append((plots.rootogram, vb.goodness_of_fit(fit)))
    for ax, (plot, result) in zip(figure.subplots(5), jobs, strict=True):
        assert plot(result, ax=ax) is ax
        assert 0 < sum(len(line.get_xdata()) for line in ax.lines) < 1000
    figure.savefig(io.BytesIO())
    plots.report(vb.check(fit, rng=0), figure=Figure()).savefig(io.BytesIO())


def test_the_density_plot_shows_the_densities():
    q, p = vb.variational_posterior(A, mean=0, var=1), vb.exact_posterior(A, mean=0, var=1)
    for line, side in zip(
        plots.density(q, p, 4, ax=Figure().subplots()).lines, (p, q), strict=True
    ):
        assert_allclose(line.get_ydata(), side[4].pdf(line.get_xdata()))


def test_a_columns_name_stays_text():
    report = vb.check(vb.fit_exact(pd.DataFrame({r"$\bad{$": A, "b": np.ones(8)})), rng=0)
    figure = plots.report(report, figure=Figure())
    figure.savefig(io.BytesIO())
    assert r"$\bad{$" in figure.get_suptitle()
