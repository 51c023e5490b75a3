"""The live page, in a real browser."""

import shutil

import pytest
import tensorflow as tf

from psclient.tests.browser import browser
from psclient.tests.support import Gate, until

MARKUP = "<img src=x onerror=\"document.title='taken'\"><b>bold</b>"


@pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs Chromium and chromedriver")
def test_through_a_workers_death_and_with_markup_in_a_name(servers, connect):
    client = connect(servers.cluster(workers=2), on_error="continue")
    gate = Gate(client)

    def step(good):
        tf.debugging.Assert(good, [MARKUP])
        gate.wait()

    def texts(selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return page.execute_script(script, selector)

    step.__name__ = MARKUP
    step = tf.function(step)
    client.schedule(step, (tf.constant(False),)).exception()
    value = client.schedule(step, (tf.constant(True),), prefer=1)
    until(gate.arrivals.numpy)

    with browser() as page:
        page.get(client.dashboard())
        until(lambda: texts("#workers td:nth-child(7)") == ["", MARKUP])
        assert texts("#closures td") == ["0", "0", "1", "0", "1", "0"]
        assert MARKUP in texts("#legend span") and MARKUP in texts("#problems li")[0]

        servers.kill("worker", 1)
        until(lambda: texts("#workers td:nth-child(3)") == ["live", "lost"])
        until(lambda: texts("#timeline rect.lost") == [f"{MARKUP}: lost"])
        assert "/job:worker/task:1" in texts("#problems li")[0]
        gate.open()
        value.fetch()
        until(lambda: texts("#rate text")[0] == "1" and texts("#closures td")[3] == "1")

        assert page.title == "psclient" and not texts("img, b")
        assert page.get_log("browser") == []  # no error, and nothing asked of another host
        client.close()
        until(lambda: "not answering" in texts("#connection")[0])
