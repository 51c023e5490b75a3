"""Saving and restoring checkpoints, warm starts, and recovering from the failure of a ps.

`checkpointer` is the public class, and `checkpointer_set` holds all of a client's. `directory`,
`saved`, `index_file` and `manifest` read what is on disk. `naming` and `matching` decide which
saved value belongs to which variable, and `saving`, `restoring` and `warm_start` move values.
"""
