"""The attacks: a file for each family, and their names, defaults and costs in `table.py`."""
