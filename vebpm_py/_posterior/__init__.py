"""Posteriors of mu, row by row."""
