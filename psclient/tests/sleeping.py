"""A pause within a TensorFlow function, which takes time on a server but no CPU."""

import tensorflow as tf


@tf.autograph.experimental.do_not_convert
def sleep(seconds):
    """It uses no iterator, so psclient does not count the time as a wait for input."""
    layout = {"output_types": [tf.int64], "output_shapes": [[]]}
    slow = tf.raw_ops.SleepDataset(
        input_dataset=tf.raw_ops.RangeDataset(start=0, stop=1, step=1, **layout),
        sleep_microseconds=tf.cast(tf.maximum(seconds * 1e6, 0), tf.int64),
        **layout,
    )
    once = tf.raw_ops.TakeDataset(input_dataset=slow, count=1, **layout)  # or its end sleeps too
    return tf.raw_ops.DatasetToSingleElement(dataset=once, **layout)[0]
