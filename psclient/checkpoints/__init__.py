"""Saving and restoring checkpoints, warm starts, and recovering from the failure of a ps.

`checkpointer` is the public class, and `checkpointer_set` holds all of a client's. `directory`
decides what a run may load and delete, and `listing`, `saved`, `index_file` and `manifest` read
what is on disk. `naming`, `sources` and `matching` decide which saved value belongs to which
variable, and `layouts`, `features`, `readers` and `rearranging` which of its rows belongs where.
`saving`, `restoring` and `warm_start` move values. `recovery`, `rollback` and `moments` take a
client back after the failure of a ps.
"""
