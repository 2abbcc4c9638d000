"""The sweep over rows that come in groups, each with one effect b = sd u, where u ~ N(0, 1).

Groups are independent, so `by_block` hands blocks of whole groups to a method: `integrals` over
each u, or the best `joint_gaussian` of it and its rows. Either way a group's
Hessian is that of its rows, as in `_kernels.sweep`, plus a few outer products (`sums`).
"""
