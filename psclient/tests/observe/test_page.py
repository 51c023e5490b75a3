"""The live page, in a real browser."""

import re
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import psclient
from psclient.tests.browser import browser, set_width
from psclient.tests.observe.test_diagnose import busy_for
from psclient.tests.servers import free_address
from psclient.tests.support import Latch, in_background, states, until

pytestmark = pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs chromedriver")

MARKUP = "<img src=x onerror=\"document.title='taken'\"><b>bold</b>"
one = tf.function(lambda: tf.constant(1))


class Page:
    """What a reader sees."""

    def __init__(self, driver):
        self.driver, self.script = driver, driver.execute_script

    def open(self, client):
        self.driver.get(client.dashboard())
        self.shows("#connection", "Live")

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.script(script, selector)

    def text(self, selector):
        return "\n".join(self.texts(selector))

    def shows(self, selector, *parts):
        """Waits until the text at `selector` has all of `parts`, and returns it."""
        seen = [""]

        def has_all():
            seen[0] = self.text(selector)
            return all(part in seen[0] for part in parts)

        try:
            until(has_all)
        except AssertionError:
            pytest.fail(f"{selector} does not show {parts}, but {seen[0]!r}")
        return seen[0]

    def values(self, chart):
        """The points of a chart that starts at zero, from left to right."""
        script = """
            const find = (part) => document.querySelector(arguments[0]).querySelector(part);
            return [find(".line").getAttribute("d"), find(".scale span").textContent];
        """
        path, top = self.script(script, chart)
        return [round(float(top) * (1 - float(y) / 100)) for y in re.findall(r",([\d.]+)", path)]

    def mouse(self, event, x, y):
        """Sends an event of the left button."""
        options = {"type": event, "x": x, "y": y, "button": "left", "buttons": 1, "clickCount": 1}
        self.driver.execute_cdp_cmd("Input.dispatchMouseEvent", options)

    def find(self, selector):
        return self.driver.find_element("css selector", selector)


@pytest.fixture(scope="module")
def driver():
    with browser() as driver:
        yield driver


@pytest.fixture
def page(driver, monkeypatch):
    monkeypatch.setattr("psclient.observe.dashboard._UPDATE_SECONDS", 0.2)
    set_width(driver, 1280)
    yield Page(driver)
    driver.get("about:blank")
    # No script failed, and nothing was asked of another host.
    assert [e for e in driver.get_log("browser") if "/updates" not in e["message"]] == []


@pytest.mark.slow
def test_frozen_workers_and_then_a_dead_ps(page, servers, connect):
    client = connect(servers.cluster(workers=2))
    client.fetch([client.schedule(one) for _ in range(60)])
    page.open(client)
    page.shows("#ps", "Memory, CPU and traffic are not known", "plain tf.distribute.Server")

    for index in 0, 1:
        servers.freeze("worker", index)
    for _ in range(40):
        client.schedule(one)
    page.shows(".banner.alarm", "Training has stopped", "task:0", "task:1", "holds 40", "start it")
    assert len(page.texts(".banner")) == 1 and "Training has stopped" in page.driver.title
    assert client.diagnose().bottleneck == "no workers"
    assert page.texts("#live .value") == ["0 of 2"] and page.texts("#speed .value") == ["0"]
    until(lambda: page.values("#depth")[-3:] == [40, 40, 40])

    servers.thaw("worker", 0)
    page.shows("#events li:first-child", "task:0", "is back")
    page.shows(".banner.warning", "A worker is lost", "task:1", "1 of its 2 workers")
    servers.thaw("worker", 1)
    page.shows("#events li:first-child", "task:1", "is back")
    client.join()
    until(lambda: "lost" not in page.text(".banner h2"))

    servers.kill("ps", 0)
    set_width(page.driver, 390, 700)
    page.shows(".banner.alarm", "ps 0 is lost", servers.spec["ps"][0], "client.recover()")
    box = page.find(".banner.alarm").rect
    assert box["y"] + box["height"] < 700 and client.diagnose().bottleneck == "lost ps"
    workers = client._membership.of_job("worker")
    until(lambda: "lost" in states(client).values() or all(w.answering for w in workers))
    assert states(client) == {0: "waiting", 1: "waiting"}
    until(lambda: page.texts("#workers .state") == ["waiting", "waiting"])
    assert page.texts("#live .value") == ["2 of 2"] and len(page.texts(".banner")) == 1

    servers.kill("worker", 1)
    until(lambda: page.texts("#workers .state") == ["waiting", "lost"])
    client.close()
    page.shows(".banner.alarm", "The job has failed", "/job:ps/task:0")


def test_a_job_that_ends_well(page, client):
    page.open(client)
    for _ in range(30):
        client.schedule(one)
    client.join()
    client.close()
    page.shows(".banner.good", "The job has ended", "30 steps", "30 finished, 0 failed")
    assert page.texts("#closures b") == ["0", "0", "30", "0", "0"]
    assert "Ended" in page.text("#connection") and not page.find("nav").is_displayed()


def test_a_job_that_fails_says_why(page, client):
    page.open(client)
    with pytest.raises(KeyError), client:
        raise KeyError(MARKUP)
    page.shows(".banner.alarm", "The job has failed", "KeyError", "<b>bold</b>")
    assert not page.texts("img")


def test_a_job_that_is_preempted(page, client):
    page.open(client)
    client._monitor.end_after_sigterm(lambda: None)  # a real SIGTERM would end the tests too
    page.shows(".banner.warning", "The job has been stopped", "SIGTERM")


def test_a_client_that_vanishes_is_not_said_to_have_ended(page, client, monkeypatch):
    page.open(client)

    def cut(*args, **options):
        raise ConnectionError

    monkeypatch.setattr("psclient.observe.page_data.PageData.take", cut)
    page.shows(".banner.alarm", "The client is not answering")
    assert "Live" not in page.text("#connection") and not page.find("nav").is_displayed()
    monkeypatch.undo()
    page.shows("#connection", "Live")


def test_a_fetch_after_each_schedule_and_then_nothing(page, solo, monkeypatch):
    client, step = solo(), tf.function(lambda: busy_for(0.1))
    for _ in range(15):
        client.schedule(step).fetch()
    assert client.diagnose().bottleneck == "empty queue"
    page.open(client)
    assert "More workers" not in page.shows(".banner", "empty queue")

    monkeypatch.setattr("psclient.observe.page_data._IDLE_SECONDS", 1)
    text = page.shows(".banner", "Nothing is running", "Nothing has run for")
    assert "busy 9" not in text and "More workers" not in text
    assert client.diagnose(seconds=1).bottleneck == "idle"


@pytest.mark.filterwarnings("ignore:.*is not a tf.function")
def test_errors_are_grouped_and_whole_and_can_be_selected(page, connect, cluster, monkeypatch):
    monkeypatch.setattr("psclient.core.journal._EVENTS_KEPT", 5)
    client = connect(cluster, on_error="continue")
    client._queue.journal.note_event("fault", "An earlier fault.")

    def step(n):
        tf.debugging.Assert(n < 0, [MARKUP, n])

    def fail_with(text):
        raise ValueError(text)

    step.__name__ = MARKUP
    step = tf.function(step)
    for n in range(12):
        client.schedule(step, (tf.constant(n),))
    client.join()
    assert client.diagnose().bottleneck == "errors"
    for text in "long " * 1000 + "end", "longer " * 5000 + "end", "A short message.":
        client.schedule(fail_with, (text,)).exception()
    page.open(client)
    assert page.texts("#errors b") == ["Once", "Once", "Once", "12 times"]
    assert MARKUP in page.texts("#errors pre")[3] and not page.texts("img, pre b")
    assert "An earlier fault." in page.text("#events")

    assert [text[-1] for text in page.texts("#errors pre")[1:3]] == ["…", "…"]
    for at in 2, 3:
        page.find(f"#errors li:nth-child({at}) button").click()
    _, longer, long, _ = page.texts("#errors pre")
    assert long.endswith("long " * 1000 + "end")
    assert longer.endswith("longer end") and "characters left out" in longer

    def finish_another():
        client.schedule(one).fetch()
        page.shows("#closures", f"{client.status().finished} finished")

    # A drag near the window's edge would scroll the page.
    page.script("arguments[0].scrollIntoView({block: 'center'})", page.find("#errors pre"))
    box = page.script("return arguments[0].getBoundingClientRect()", page.find("#errors pre"))
    y = box["top"] + 9
    page.mouse("mousePressed", box["left"] + 1, y)
    page.mouse("mouseMoved", box["left"] + 50, y)
    finish_another()  # in the middle of the drag
    y = page.script("return document.querySelector('#errors pre').getBoundingClientRect().top") + 9
    page.mouse("mouseMoved", box["right"] + 8, y)
    page.mouse("mouseReleased", box["right"] + 8, y)
    selected = "fail_with: ValueError: A short message."
    assert page.script("return String(getSelection())").strip() == selected
    client.schedule(fail_with, ("Another one, which is listed above it.",)).exception()
    finish_another()
    assert page.script("return String(getSelection())").strip() == selected


ILLEGIBLE = """
    const found = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        const text = texts.currentNode, range = document.createRange();
        range.selectNode(text);
        if (!text.data.trim() || text.parentNode.tagName === "title") continue;
        const card = text.parentNode.closest("section, header").getBoundingClientRect();
        const lines = [...range.getClientRects()];
        const bad = (box) => box.height < 12 || box.left < card.left || box.right > card.right;
        if (!lines.length || lines.some(bad) || card.right > innerWidth) found.push(text.data);
    }
    return found;
"""


def test_eight_workers_are_legible_at_any_width(page, connect, cluster):
    spec = cluster.spec
    absent = {index: free_address() for index in range(2, 8)}
    client = connect({**spec, "worker": {**spec["worker"], **absent}})
    latch = Latch(client)
    latch.wait.python_function.__name__ = "a_step_with_a_rather_long_name_" + MARKUP
    client.schedule(tf.function(latch.wait.python_function))
    page.open(client)
    page.shows("#workers .running", MARKUP)
    assert len(page.texts("#workers li")) == 8 and not page.texts("img")
    for width in 390, 600, 730, 800, 1010, 1280:
        set_width(page.driver, width)
        assert page.script(ILLEGIBLE) == [], width
        assert page.script("return document.documentElement.scrollWidth") == width
        assert page.find(".lane").rect["width"] > 200


def test_the_epoch_of_run_epoch(page, client):
    latch = Latch(client)
    data = psclient.ShardedDataset([0, 0, 0, 1], lambda n: tf.data.Dataset.from_tensors(n))

    def step(n):
        if n == 1:
            latch.wait()

    page.open(client)
    epoch = in_background(client.run_epoch, step, data)
    page.shows("#epoch", "Epoch1", "3 of 4 shards, 3 batches")
    latch.open()
    epoch.result(60)
    page.shows("#epoch", "4 of 4 shards, 4 batches, finished")


def test_what_a_person_who_trains_a_model_asks(page, connect, cluster, tmp_path):
    client = connect(cluster)
    with client.strategy.scope():
        items = keras.layers.Embedding(50_000, 10, name="items")
        model = keras.Sequential([keras.Input((), dtype="int32"), items, keras.layers.Dense(1)])
        model.compile("adam", "mse", metrics=["mae"])
    x, y = np.arange(120, dtype="int32"), np.ones((120, 1), "float32")
    page.open(client)
    page.shows("#checkpoint", "None", "not set up")
    client.checkpoint(tmp_path, model=model)

    def look(epoch, logs):
        page.shows("#epoch", f"{epoch + 1} of 2", "0 of 30 batches")

    trainer, callback = psclient.keras.Trainer(model, client), keras.callbacks.LambdaCallback(look)
    history = trainer.fit(x, y, 4, 2, 0, [callback], validation_data=(x[:4], y[:4])).history
    page.shows("#epoch", "2 of 2", "30 of 30 batches, finished")
    assert page.texts("#curves h2 > span:first-child") == ["loss", "mae"]
    latest = [history[name][-1] for name in ("loss", "val_loss", "mae", "val_mae")]
    assert [*map(float, page.texts("#curves h2 b"))] == pytest.approx(latest, rel=1e-3)
    assert re.fullmatch(r"\d+ s", page.text("#checkpoint .value"))
    assert page.texts("#live .value") == ["2 of 2"] and "62 steps in all" in page.text("#speed")
    assert max(page.values("#rate")) > 0 and "queueing" not in page.text("body")

    page.shows("#ps .sizes", "items/embeddings1 MB + 2 MB in slots")
    until(lambda: len(page.texts("#ps dl")) == 2)
    assert re.fullmatch(
        r"Memory.+ of .+CPU\d+% of \d+ cores?Traffic.+ in, .+ out", page.texts("dl")[0]
    )

    trainer.fit(x[:4], y[:4] * np.nan, 4, verbose=0)
    page.shows(".banner.alarm", "The loss is not a finite number")
    client.close()
    page.shows(".banner.alarm", "The job has ended, and its loss is not a finite number")
