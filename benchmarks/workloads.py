"""The user code that both coordinators run. Each workload gives a function and its arguments."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

Workload = tuple[Any, Callable[[int], tuple[Any, ...]]]


def _no_arguments(_: int) -> tuple[()]:
    return ()


@functools.cache
def scalar(strategy: tf.distribute.Strategy) -> Workload:
    @tf.function
    def draw() -> tf.Tensor:
        return tf.random.uniform([])

    return draw, _no_arguments


@functools.cache
def argument(strategy: tf.distribute.Strategy) -> Workload:
    @tf.function
    def double(x: tf.Tensor) -> tf.Tensor:
        return 2 * x

    return double, lambda i: (tf.constant(float(i)),)


@functools.cache
def counter(strategy: tf.distribute.Strategy) -> Workload:
    with strategy.scope():
        count = tf.Variable(0, dtype=tf.int64)

    @tf.function
    def add_one() -> tf.Tensor:
        return count.assign_add(1)

    return add_one, _no_arguments


@functools.cache
def sgd(strategy: tf.distribute.Strategy) -> Workload:
    shapes = list(itertools.pairwise([64] * 8 + [10]))
    with strategy.scope():
        kernels = [tf.Variable(tf.random.normal(shape, stddev=0.1)) for shape in shapes]
        biases = [tf.Variable(tf.zeros(shape[1])) for shape in shapes]

    @tf.function
    def step() -> tf.Tensor:
        x = tf.random.normal([32, 64])
        labels = tf.cast(x[:, 0] > 0, tf.int32)
        with tf.GradientTape() as tape:
            for kernel, bias in zip(kernels, biases, strict=True):
                x = tf.tanh(x @ kernel + bias)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x))
        variables = kernels + biases
        for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
            variable.assign_sub(0.01 * gradient)
        return loss

    return step, _no_arguments


@functools.cache
def megabyte(strategy: tf.distribute.Strategy) -> Workload:
    @tf.function
    def add_one(x: tf.Tensor) -> tf.Tensor:
        return x + 1

    return add_one, lambda i: (tf.fill([1 << 18], float(i)),)


@functools.cache
def compute(strategy: tf.distribute.Strategy) -> Workload:
    """A fixed amount of arithmetic, which takes 75 to 110 ms, by machine."""

    @tf.function
    def multiply() -> tf.Tensor:
        x = tf.random.normal([512, 512])
        for _ in tf.range(32):
            x = tf.tanh(x @ x)
        return tf.reduce_sum(x)

    return multiply, _no_arguments


def rate(rig: Any, name: str, count: int, one_at_a_time: bool = False) -> float:
    """Closures a second, from making the first argument to having fetched the last result."""
    coordinator = rig.coordinator
    fn, arguments = globals()[name](coordinator.strategy)
    began = time.perf_counter()
    if one_at_a_time:
        for i in range(count):
            coordinator.schedule(fn, args=arguments(i)).fetch()
    else:
        values = [coordinator.schedule(fn, args=arguments(i)) for i in range(count)]
        coordinator.join()
        coordinator.fetch(values)
    return count / (time.perf_counter() - began)
