"""Finding objects on the heap, and the references that traces keep."""

import threading
import weakref

import tensorflow as tf

from psclient.tests.support import LIMIT, in_background
from psclient.tfcompat.heap import instances_of, replace_references


def test_instances_are_found_beside_a_dead_proxy():
    class Thing:
        pass

    thing, dead = Thing(), weakref.proxy(Thing())
    assert instances_of(Thing) == [thing] and type(dead) is weakref.ProxyType


def test_instances_of_subclasses_are_found_once():
    class Base:
        pass

    class Left(Base):
        pass

    class Right(Base):
        pass

    class Both(Left, Right):
        pass

    things = {Base(), Left(), Both()}
    found = instances_of((Base, Right))
    assert set(found) == things and len(found) == 3


def test_a_trace_keeps_its_handles_where_they_can_be_replaced():
    old, new = tf.Variable(1), tf.Variable(2)
    read = tf.function(lambda: old + 0).get_concrete_function()
    replace_references([old.handle], [new.handle])
    assert read().numpy() == old.numpy() == 2


def test_a_search_does_not_disturb_another_thread():
    done = threading.Event()

    def fill_tuples():
        while not done.is_set():
            tuple(number for number in range(300_000))

    filling = in_background(fill_tuples)
    for _ in range(5):
        instances_of(tf.Variable)
    done.set()
    filling.result(LIMIT)
