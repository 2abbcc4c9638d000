"""The arithmetic of the loop over sites (`_solve.sites`): sparse algebra, and sums over rows."""
