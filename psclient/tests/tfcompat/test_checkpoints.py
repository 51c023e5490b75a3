"""What psclient assumes of the insides of `tf.train.Checkpoint`."""

import tensorflow as tf

from psclient.tfcompat import checkpoints

OPTIONS = tf.train.CheckpointOptions()


def test_the_graph_has_a_node_for_each_object_in_order():
    inner = tf.Variable(1)
    graph = checkpoints.object_graph(root := tf.train.Checkpoint(items=[inner]))
    (items,) = graph.proto.nodes[0].children
    (first,) = graph.proto.nodes[items.node_id].children
    assert graph.objects[0] is root and graph.objects[first.node_id] is inner


def test_a_variable_that_is_left_out_keeps_its_key(tmp_path):
    ours, theirs = tf.Variable(1), tf.Variable(2)
    root, prefix = tf.train.Checkpoint(ours=ours, theirs=theirs), f"{tmp_path}/rest"
    graph, wrote = checkpoints.save_all_but(root, [], lambda thing: thing is ours, prefix, OPTIONS)
    keys = [each.checkpoint_key for node in graph.proto.nodes for each in node.attributes]
    assert wrote and keys == [f"{name}/.ATTRIBUTES/VARIABLE_VALUE" for name in ("ours", "theirs")]
    assert [key for key, _ in tf.train.list_variables(prefix)] == keys[1:]


def test_chosen_nodes_are_restored_now_or_when_they_are_made(tmp_path):
    saved = tf.train.Checkpoint(a=tf.Variable(1), b=tf.Variable(2), c=tf.Variable(3))
    path = saved.write(f"{tmp_path}/all")
    graph = checkpoints.TrackableObjectGraph.FromString(
        tf.train.load_variable(path, checkpoints.GRAPH_KEY)
    )
    nodes = {child.local_name: child.node_id for child in graph.nodes[0].children}
    root = tf.train.Checkpoint(a=tf.Variable(0), b=tf.Variable(0))
    checkpoints.restore_objects(root, path, graph, {nodes["b"]: root.a}, OPTIONS)
    checkpoints.restore_when_made(root, path, graph, [nodes["c"]], OPTIONS)
    root.c = tf.Variable(0)
    assert (root.a.numpy(), root.b.numpy(), root.c.numpy()) == (2, 0, 3)
