"""Empirical Bayes for counts: x_i ~ Poisson(s_i exp(mu_i)), mu_i ~ N(mean, var).

Examples
--------
>>> import vebpm_py as vb
>>> fit = vb.fit_exact([0, 1, 0, 3, 12, 2, 0, 7])
>>> round(fit.prior.mean, 4), round(fit.prior.var, 4)
(0.3236, 1.9847)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vebpm_py._api import *  # noqa: F403

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Deferred, so that `vebpm --help` does not wait for numba.
    if name == "__all__" or not name.startswith("_"):
        api = import_module("vebpm_py._api")
        globals().update({public: getattr(api, public) for public in ("__all__", *api.__all__)})
    if name not in globals():
        raise AttributeError(f"module 'vebpm_py' has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return list(__getattr__("__all__"))
