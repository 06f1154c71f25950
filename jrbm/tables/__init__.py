"""Data frames and text tables, and the schemas that turn them into a model's states.

Start at schema.py. columns.py and support.py say how one column is modelled, and inference.py how
that is chosen. scoring.py scores a table, and csv.py and npy.py read the command line's files.
"""
