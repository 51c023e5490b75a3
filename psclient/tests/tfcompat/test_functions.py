"""The insides of `tf.function` are still as `functions` expects."""

import collections

import pytest
import tensorflow as tf

from psclient.tfcompat.tracing import functions

SCALAR = tf.TensorSpec([], tf.float32)
Pair = collections.namedtuple("Pair", "x y")


def traced(fn, *args, **kwargs):
    return tf.function(fn, autograph=False).get_concrete_function(*args, **kwargs)


def constraint_for(value):
    (parameter,) = functions.parameters_of(traced(lambda x: None, value))
    return parameter.type_constraint


def test_a_function_shows_its_signature_and_its_defaults():
    fn = tf.function(lambda x, y=2: x)
    assert isinstance(fn, functions.Function) and not functions.has_one_trace(fn)
    assert functions.default_arguments(fn) == {"y": 2}
    assert functions.has_one_trace(tf.function(lambda x: x, input_signature=[SCALAR]))
    assert functions.has_one_trace(traced(lambda: None))


def test_parameters_come_in_the_order_of_the_graphs_inputs():
    concrete = traced(lambda c, **rest: None, SCALAR, **{"b": SCALAR, "a-1": SCALAR})
    names = [parameter.name for parameter in functions.parameters_of(concrete)]
    assert names == ["c", functions.keyword_name("a-1"), "b"]
    assert names == [tensor.op.name for tensor in concrete.inputs]


def test_a_repeated_variable_is_passed_once():
    v, w = tf.Variable(1), tf.Variable(2)
    concrete = traced(lambda a, b, c: a + b + c, v, w, v)
    assert (functions.repeated_inputs(concrete), len(concrete.inputs)) == ({2}, 2)


@pytest.mark.parametrize("make", [Pair, lambda *x: x, lambda *x: [*x], lambda x, y: {1: y, 0: x}])
def test_a_containers_constraint_has_one_for_each_item(make):
    vector = tf.TensorSpec([2], tf.int32)
    constraint = constraint_for(make(SCALAR, vector))
    assert functions.pair_with_type(constraint, make(1, 2)) == [(SCALAR, 1), (vector, 2)]
    assert functions.pair_with_type(constraint, [1, 2, 3]) is None


def test_a_constraint_casts_values_and_checks_specs():
    constraint = constraint_for(tf.TensorSpec([None], tf.float32))
    (tensor,) = functions.cast_to_tensors(constraint, [1, 2])
    assert (tensor.dtype, tensor.numpy().tolist()) == (tf.float32, [1, 2])
    assert functions.specs_of([tensor])[0].is_compatible_with(tf.TensorSpec([2]))
    assert functions.spec_fits(tf.TensorSpec([2]), constraint)
    assert not functions.spec_fits(SCALAR, constraint)


def test_a_gradient_adds_outputs_that_are_left_out():
    concrete, x = traced(lambda x: tf.sin(tf.sin(x)), SCALAR), tf.constant(1.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = concrete(x)
    tape.gradient(y, x)
    assert len(concrete.outputs) > len(functions.outputs_of(concrete)) == 1
