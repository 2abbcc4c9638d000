"""Array types, threads and text tables, which every layer shares."""
