"""The parameter store: Keras 3's variables as NumPy arrays on the ps tasks. It has no TensorFlow.

`specs` says what a variable and an access are, and `plan` where the parts go. On a ps, a `Store`
holds a `Table` for each part, and a `Session` answers one connection. A caller has a `Link` to all
the ps tasks, through which it runs `programs`. What crosses the network is in `frames`.

`saves` writes a `Snapshot` of each table to files, and `loads` reads `pieces` of those back.

Numba takes a second to load, so `kernels` is imported only when a step first needs it.
"""
