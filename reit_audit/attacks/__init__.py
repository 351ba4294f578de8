"""The attacks. Each has a file that holds its search, its defaults, its cost and its bound.

To add an attack, add a file that calls `register`, as `transfer.py` does. `catalog.py` finds it.
The files that register nothing are what the attacks share: `attack`, `ball`, `apgd`, `probes`,
`scores`, `searches`, `stock` and `own`.
"""
