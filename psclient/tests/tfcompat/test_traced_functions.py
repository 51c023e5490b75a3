"""A `tf.function` can be pickled once its traces are left out."""

import cloudpickle
import tensorflow as tf

from psclient.tfcompat.tracing.functions import untraced_copy


def test_a_traced_function_is_copied_with_its_options():
    @tf.function(input_signature=[tf.TensorSpec([], tf.float32)])
    def double(x):
        return 2 * x

    assert untraced_copy(double) is None and untraced_copy(tf.constant(1)) is None
    double(1)
    copy = cloudpickle.loads(cloudpickle.dumps(untraced_copy(double)))
    assert copy.__name__ == "double" and copy.experimental_get_tracing_count() == 0
    assert copy(2) == 4 and copy(2).dtype == tf.float32
