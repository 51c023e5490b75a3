"""Saving and restoring checkpoints, warm starts and export.

`checkpointer` is the public class, and `checkpointer_set` holds all of a client's. `directory`
decides what a run may load and delete, and `listing`, `saved`, `index_file` and `manifest` read
what is on disk. `naming`, `sources` and `matching` decide which saved value belongs to which
variable, and `layouts`, `features`, `readers` and `rearranging` which of its rows belongs where.
`saving`, `restoring` and `warm_start` move values. `moments` keeps what a recovery needs
besides the checkpoints.
"""
