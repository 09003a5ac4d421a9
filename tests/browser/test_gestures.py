"""`pocketfed demo --phone`, from recording to live prediction, with every byte on the wire recorded."""

import math
import re
import time

import numpy as np
from websockets.frames import Frame
from websockets.streams import StreamReader

from pocketfed.commands.demo import GESTURES
from pocketfed.runtime.plan import read_manifest
from tests.support.brokers import free_port, wait_until
from tests.support.phones import Page, recording_proxy

MOVES = {
    "shake": lambda t: (9 * math.sin(17 * t), 3 + 7 * math.cos(17 * t), 8 + 5 * math.sin(17 * t + 1)),
    "still": lambda t: (1.3 + 0.2 * math.sin(40 * t), 2.7, 9.1),
}
WITNESS = """
    window.sensed = [];
    addEventListener("devicemotion", ({accelerationIncludingGravity: a}) => {
        if (a?.x) sensed.push([a.x, a.y, a.z]);
    });
"""


def unmasked(connection):
    """A browser masks what it sends on a WebSocket, so a search of the raw bytes could find nothing."""
    if not connection.startswith(b"GET /mqtt"):
        return bytes(connection)
    head, _, frames = connection.partition(b"\r\n\r\n")
    (reader := StreamReader()).feed_data(frames)
    while True:
        try:
            next(Frame.parse(reader.read_exact, mask=True))
            return bytes(head)
        except StopIteration as parsed:
            head += parsed.value.data


def holds_any(traffic, readings):
    """Looks for each reading as text, and as floats, both raw and as the model is given them."""
    scalings = [column.scaling for column in read_manifest(GESTURES).schema.numbers]
    scaled = (readings - [each.mean for each in scalings]) / [each.scale for each in scalings]
    numbers = np.array(re.findall(rb"-?\d+(?:\.\d+)?", traffic), float)
    floats = [
        np.frombuffer(traffic, kind, (len(traffic) - 8) // size, start)
        for kind, size in (("<f4", 4), ("<f8", 8))
        for start in range(size)
    ]
    wanted = {tuple(each) for each in np.round(np.vstack([readings, scaled]), 3).tolist()}
    with np.errstate(all="ignore"):
        for values in numbers, *floats:
            values = values.astype(float).round(3)
            starts = np.flatnonzero(np.isin(values[:-2], [each[0] for each in wanted]))
            if any(tuple(values[at : at + 3].tolist()) in wanted for at in starts):
                return True
    return False


def test_gestures_are_learned_and_recognised_and_no_reading_leaves(browser, commands):
    demo = commands.start("demo", "--phone", "--port", port := free_port())
    link = wait_until(lambda: re.search(r"http://localhost:\d+/#id=\w+", demo.log()), 120)[0]
    with (
        recording_proxy(port) as (proxy, sent, _),
        Page(browser, link.replace(str(port), str(proxy)), before=WITNESS) as page,
    ):

        def moving(gesture):
            return lambda: page.sense(MOVES[gesture](time.monotonic())) or time.sleep(0.01)

        def recognises(gesture):
            page.until(lambda: page.text("guess") == gesture, meanwhile=moving(gesture))

        page.keep_still()
        page.join()
        for gesture in MOVES:
            page.tap(f"#labels [value={gesture}]")
            page.until(
                lambda gesture=gesture: f"“{gesture}”" in page.text("files"), meanwhile=moving(gesture)
            )
        page.until(lambda: page.text("score") == "100% right")
        page.tap("#sense")
        for gesture in "shake", "still", "shake":
            recognises(gesture)
        readings = np.array(page.run("return sensed"))

        # The recordings, the name and the model outlast a reload, and predicting needs no fleet.
        page.tap("#leave")
        page.reaches("out")
        page.driver.refresh()
        page.reaches("out")
        assert "“phone”" in page.text("who")
        assert page.text("files").count("Recording of") == 2
        page.tap("#sense")
        recognises("still")

    traffic = b"".join(map(unmasked, sent))
    assert b'"examples"' in traffic and len(np.unique(readings, axis=0)) > 20
    assert not holds_any(traffic, readings)
    for leak in readings[7].astype("<f4").tobytes(), ",".join(map(str, readings[7])).encode():
        assert holds_any(traffic[:999] + b" " + leak + bytes(20), readings)
    assert not [line for line in browser.get_log("browser") if "Content Security Policy" in line["message"]]
