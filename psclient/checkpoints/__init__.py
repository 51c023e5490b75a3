"""Saving and restoring checkpoints, warm starts and export.

- `checkpointer` is the public class, and `checkpointer_set` holds all of a client's. `saver`
  decides what kind each save is, `autosave` when it comes, and `lanes` which may overlap.
- `directory` decides what a run may load and delete. `listing` and `storage` reach its files.
- `bundle`, `bundle_index` and `bundle_writer` are TensorFlow's format, and `manifest` is what
  psclient adds. `saved` and `tables` show a chain of those as one checkpoint.
- `saving` writes one, with `stored_state` and `ordinary_state`. `chain` is what the next one needs.
  `frozen_tables` has what `stored_state` shares with an export.
- `naming`, `sources` and `matching` decide which saved value belongs to which variable, and
  `layouts`, `features`, `readers` and `rearranging` which of its rows belongs where.
- `restoring` and `warm_start` load values, through `store_loading` and `variable_loading`.
- `moments` keeps what a recovery needs besides the checkpoints.
"""
