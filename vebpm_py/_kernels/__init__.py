"""Compiled numerics. Kernels trust their input, fill buffers and return scalars.

Symbols used throughout:

====== ==========================================================
x      the count
eta    prior mean + log exposure, the prior mean of log lam
var    the prior variance
lam    the Poisson mean, s exp(mu), at the posterior's centre
w      var * lam, the weight of the count against the prior
d      mu minus the mode of the exact posterior
m, v   mean and variance of the Gaussian q(mu)
====== ==========================================================
"""
