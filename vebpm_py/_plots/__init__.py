"""The pictures that `vebpm_py.plots` exports."""
