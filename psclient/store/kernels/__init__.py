"""The loops over ids and rows, which Numba compiles. None holds the interpreter lock.

They work on addresses, so one call serves any number of tables. They check no bounds: `serving`
checks a request once, before anything is changed.
"""
