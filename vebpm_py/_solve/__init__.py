"""Estimating the prior: from compressed rows, through the ascent, to a result."""
