"""Maximising a model's objective. The algorithm is in `coordinate_ascent`."""
