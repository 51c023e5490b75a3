"""Graphs can still be built op by op as `graphs` expects."""

import tensorflow as tf
from tensorflow.python.eager import context

from psclient.tfcompat.tracing import graphs

SCALAR = tf.TensorSpec([], tf.int32)


def test_a_graph_can_be_built_without_registering_a_function():
    context.ensure_initialized()
    registered = context.context().list_function_names()
    graph = graphs.graph_of(tf.negative, [SCALAR])
    assert [op.type for op in graph.get_operations()] == ["Placeholder", "Neg"]
    assert context.context().list_function_names() <= registered


def test_a_graph_that_calls_a_function_takes_its_captures_as_inputs():
    v = tf.Variable(1)
    concrete = tf.function(lambda x: x + v, autograph=False).get_concrete_function(SCALAR)
    graph = graphs.graph_that_calls(concrete)
    assert [tensor.dtype for tensor in graph.inputs] == [tf.int32, tf.resource]
    assert graph.control_outputs == [graph.outputs[0].op]
    (callee,) = graphs.functions_of(graph).values()
    assert callee.graph is concrete.graph
    assert len(callee.cached_definition.signature.input_arg) == 2


def test_an_added_op_can_call_a_function_that_we_made():
    negate = graphs.make_function("negate", [SCALAR], lambda x: ([-x], tf.no_op()))
    types = tf.compat.v1.AttrValue(list={"type": [tf.int32.as_datatype_enum]})
    attrs = {"Tin": types, "Tout": types, "f": tf.compat.v1.AttrValue(func={"name": negate.name})}

    def build(x):
        op = graphs.add_op("PartitionedCall", "call", [x], [], [tf.int32], attrs, "", [negate])
        return op.outputs[0]

    assert tf.compat.v1.wrap_function(build, [SCALAR])(tf.constant(4)) == -4


def test_an_ops_input_can_be_replaced():
    def build(x):
        result = tf.negative(x)
        graphs.replace_input(result.op, 0, x + 1)
        return result

    assert tf.compat.v1.wrap_function(build, [SCALAR])(tf.constant(4)) == -5
