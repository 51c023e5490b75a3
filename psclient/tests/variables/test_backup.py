"""The client's copies of small values that no checkpoint holds."""

import tensorflow as tf

from psclient.tfcompat.variables import unwrap_variable
from psclient.variables.backup import UnsavedValueBackup


def test_copies_follow_unsaved_variables_and_outlast_a_ps_that_dies_in_a_search(servers, connect):
    client = connect(servers.cluster(workers=1))
    with client.strategy.scope():
        values = 1, 2, tf.zeros([1 << 15])
        saved, unsaved, large = (unwrap_variable(tf.Variable(value)) for value in values)
    backup = UnsavedValueBackup(tf.train.Checkpoint(saved=saved))
    backup.copy_values()
    assert [backup.value_of(each) for each in (saved, unsaved, large)] == [None, 2, None]

    unsaved.assign(3)
    backup.copy_values()
    servers.kill("ps", 0)
    backup.expect_new_variables()
    backup.copy_values()
    assert backup.value_of(unsaved) == 3
