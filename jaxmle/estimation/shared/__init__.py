"""A simultaneous fit: *shared* parameters have one value in all groups, and each group has its *own* value of the rest.

The joint Hessian is a block arrow, so the own parameters are eliminated group by group (variable projection: Golub and
Pereyra, 1973), and time and memory are linear in the number of groups.
"""
