"""Can a fit be trusted? Divergences, the Poisson trick, the report and goodness of fit."""
