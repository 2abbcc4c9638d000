"""The oracle, the studies, the benchmarks and the example data."""
