"""How good the approximation, the checks and the estimates are."""
