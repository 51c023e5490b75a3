"""A process with no psclient that serves a published model, loaded in both of TensorFlow's ways."""

import json

import numpy as np

from psclient.tests.support import python

SCRIPT = """
import json, sys, threading, numpy as np, tensorflow as tf

def load(path):
    global loaded, session, signatures
    loaded = tf.saved_model.load(path)
    with tf.Graph().as_default():  # as TensorFlow Serving does
        session = tf.compat.v1.Session()
        signatures = tf.compat.v1.saved_model.load(session, ["serve"], path).signature_def

def in_session(name, inputs):
    own, (output,) = signatures[name].inputs, signatures[name].outputs.values()
    return session.run(output.name, {own[key].name: value for key, value in inputs.items()})

def apply(path):
    return [int(loaded.apply_changes(path)), int(in_session("apply_changes", {"path": [path]})[0])]

def predict(inputs):
    specs = loaded.signatures["serving_default"].structured_input_signature[1]
    tensors = {key: tf.constant(value, specs[key].dtype) for key, value in inputs.items()}
    (found,) = loaded.signatures["serving_default"](**tensors).values()
    return [found.numpy().tolist(), in_session("serving_default", inputs).tolist()]

def send_requests(inputs, owners):
    # The first output of each row is its id, which training leaves alone, or 0 if it has no row.
    def send():
        try:
            while not done.is_set():
                for found in np.array(predict(inputs))[:, :, 0]:
                    assert ((found == owners) | (found == 0)).all(), "an id has another's row"
                    answered.append(np.count_nonzero(found))
        except BaseException as error:
            errors.append(repr(error))
    senders.extend(threading.Thread(target=send) for _ in range(2))
    for sender in senders:
        sender.start()

def end_requests():
    done.set()
    for sender in senders:
        sender.join()
    assert not errors and "psclient" not in sys.modules, errors
    return [len(answered), int(sum(answered))]

done, senders, answered, errors = threading.Event(), [], [], []
for line in sys.stdin:
    name, *arguments = json.loads(line)
    try:
        print(json.dumps([globals()[name](*arguments), None]), flush=True)
    except Exception as error:
        print(json.dumps([None, repr(error)]), flush=True)
"""


class Server:
    def __enter__(self):
        self._process = python(SCRIPT)
        return self

    def __exit__(self, *exc_info):
        with self._process:
            self._process.kill()

    def __call__(self, *command):
        print(json.dumps(command, default=np.ndarray.tolist), file=self._process.stdin, flush=True)
        result, error = json.loads(self._process.stdout.readline())
        assert not error, error
        return result
