"""How `tf.summary` behaves in a traced function, and how its calls are collected."""

import tensorflow as tf

from psclient.tfcompat.tracing import summaries


def test_a_summary_is_seen_though_there_is_no_writer():
    def seen(fn):
        nested = tf.function(fn, autograph=False)
        outer = tf.function(lambda: nested(), autograph=False)
        return summaries.has_summaries(outer.get_concrete_function())

    assert seen(lambda: tf.summary.scalar("a", 1.0))
    assert seen(lambda: tf.summary.experimental.write_raw_pb(b""))
    assert not seen(lambda: tf.constant(1.0, name="write_summary"))


def test_summaries_come_out_of_branches_loops_and_nested_functions(tmp_path):
    raw = tf.compat.v1.Summary(value=[{"tag": "raw", "simple_value": 1}]).SerializeToString()
    nested = tf.function(lambda: tf.summary.text("nested", "words"), autograph=False)

    def body(i):
        tf.summary.scalar("loop", i, step=i)
        return [i + 1]

    def step(wanted):
        nested()  # this trace has no writer
        collector = summaries.SummaryCollector(wanted)
        with collector.collecting():
            nested()
            tf.while_loop(lambda i: i < 2, body, [tf.constant(0, tf.int64)])
            tf.cond(wanted, lambda: tf.summary.experimental.write_raw_pb(raw), lambda: False)
            with tf.summary.record_if(True):
                tf.summary.scalar("always", 1.0)
            tf.summary.flush()
        return collector.rows()

    first, second = (tf.function(step, autograph=False) for _ in range(2))
    assert len(first(tf.constant(False))) == len(first(tf.constant(False))) == 1
    rows = second(tf.constant(True)).numpy()
    with tf.summary.create_file_writer(str(tmp_path)).as_default(7):
        summaries.write_rows(rows)
        with tf.summary.record_if(False):
            summaries.write_rows(rows)
    assert summaries.default_writer() is None
    events = tf.compat.v1.train.summary_iterator(str(next(tmp_path.iterdir())))
    written = [(v.tag.split("/")[-1], event.step) for event in events for v in event.summary.value]
    assert written == [("nested", 7), ("loop", 0), ("loop", 1), ("raw", 7), *[("always", 7)] * 2]
