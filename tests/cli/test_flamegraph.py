"""The flame graph in a real browser, driven by mouse and keyboard."""

import colorsys
import json
import re
import xml.etree.ElementTree as ET
from dataclasses import replace

import pytest

from fleetprof.profiles.model import Frame, FrameKind, Profile
from fleetprof.profiles.pprof import write_profile
from tests.support.cli import fleetprof
from tests.support.profiles import MAIN, PRICE, START_NS, VFS_READ, interval, stack, streamed
from tools.browser import Browser, find_browser

TAX = Frame("tax", binary="/usr/bin/shop")
SHOP = {stack(PRICE, MAIN): 300, stack(TAX, PRICE, PRICE, MAIN): 200, stack(VFS_READ, MAIN): 500}
HOSTILE = [
    "</script><script>window.hit=1</script>",
    "<img src=x onerror=window.hit=1>",
    "<!--$data",
]


@pytest.fixture(scope="module")
def browser():
    if not find_browser():
        pytest.skip("Chromium is not installed; `make test` sets it up on Debian")
    with Browser() as running:
        yield running


@pytest.fixture
def draw(tmp_path):
    def run(output, *intervals, base=(), flags=(), policy="checkout"):
        write_profile(Profile(policy, "worker-1", list(intervals)), tmp_path / "p")
        write_profile(Profile("before", "worker-1", list(base)), tmp_path / "base")
        diff = ["--diff", "base"] if base else []
        result = fleetprof("report", "p", "-o", output, *diff, *flags, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return tmp_path / output

    return run


def text(browser, selector):
    return browser.value(f"document.querySelector({selector!r}).innerText")


def place(browser, share, row, from_top=False):
    """A point on the page, from where a flame graph must have a frame."""
    box = browser.value("document.querySelector('canvas').getBoundingClientRect().toJSON()")
    y = box["top"] + 19 * row + 9 if from_top else box["bottom"] - 19 * row - 9
    return box["left"] + share * box["width"], y


def hovered(browser, *where):
    browser.point(*place(browser, *where))
    return text(browser, "#tip")


def colour(browser, share, row):
    return browser.value(
        "(c => [...c.getContext('2d').getImageData("
        f"c.width * {share}, c.height - 19 * {row} - 18, 1, 1).data])"
        "(document.querySelector('canvas'))"
    )[:3]


def complaints(browser):
    """Exceptions, and what the content security policy refused."""
    return [
        event
        for event in browser.events
        if event.get("method") == "Runtime.exceptionThrown"
        or event.get("params", {}).get("entry", {}).get("level") == "error"
    ]


def test_widths_zoom_reset_and_icicle_by_mouse(browser, draw):
    page = draw("flame.html", replace(interval(0, SHOP, 97), cpu_tax=0.0012))
    browser.open(page)
    for words in (
        "checkout",
        "2026-01-05",
        "97 Hz",
        "0.12%",
        "Dropped\n0",
        "Incomplete\n0",
        "Named",
    ):
        assert words in text(browser, "header")
    assert "is not time" in text(browser, "#help")
    assert hovered(browser, 0.49, 3).startswith("price\n50.0% (500 samples), self 30.0%")
    assert hovered(browser, 0.51, 3).startswith("vfs_read\n50.0%")
    assert colour(browser, 0.3, 3)[0] > colour(browser, 0.3, 3)[2]
    assert colour(browser, 0.7, 3)[2] > colour(browser, 0.7, 3)[1]

    browser.point(*place(browser, 0.2, 3), click=True)
    assert hovered(browser, 0.95, 5).startswith("tax\n20.0%")
    browser.value("document.querySelector('#reset').click()")
    browser.value("document.querySelector('#icicle').click()")
    assert hovered(browser, 0.95, 3, True).startswith("vfs_read")

    requests = [e for e in browser.events if e.get("method") == "Network.requestWillBeSent"]
    assert [each["params"]["request"]["url"] for each in requests] == [page.as_uri()]
    assert complaints(browser) == [] and page.stat().st_mode & 0o777 == 0o600


def test_search_table_and_theme_by_keyboard(browser, draw):
    browser.open(draw("flame.html", interval(0, SHOP)), dark=True)
    background = "getComputedStyle(document.body).backgroundColor"
    assert browser.value(background) == "rgb(22, 24, 29)"
    browser.press("t")
    assert browser.value(background) == "rgb(255, 255, 255)"

    browser.press("/", *"PRI")
    assert text(browser, "#matched") == "50.0% matched"
    browser.press("Escape", "/", *"/tax|vfs/")
    assert text(browser, "#matched") == "70.0% matched"
    browser.press("Escape", "/", *"/(/")
    assert "not a regular" in text(browser, "#matched")

    browser.press("Escape", *["ArrowUp"] * 3, "ArrowRight", "Enter")
    assert text(browser, "#details").startswith("vfs_read")
    assert hovered(browser, 0.05, 3).startswith("vfs_read")
    browser.press("Escape")
    assert hovered(browser, 0.05, 3).startswith("price")
    rows = [row.split("\t")[:3] for row in text(browser, "tbody").splitlines()]
    assert rows[:2] == [["50.0%", "50.0%", "vfs_read"], ["30.0%", "50.0%", "price"]]
    assert complaints(browser) == []


@pytest.mark.parametrize("output", ["flame.html", "flame.svg"])
def test_names_stay_text(browser, draw, output):
    counts = {stack(Frame(name + "\x00\n"), process=name): 10 for name in HOSTILE}
    page = draw(output, interval(0, counts), policy=HOSTILE[0])
    browser.open(page)
    assert browser.value("[window.hit, document.querySelectorAll('img, parsererror').length]") == [
        None,
        0,
    ]
    shown = browser.value(
        "(document.querySelector('tbody') ?? document.documentElement).textContent"
    )
    assert all(rf"{name}\x00\n" in shown for name in HOSTILE) and complaints(browser) == []


def test_an_empty_a_lossy_and_a_very_deep_profile_are_drawn(browser, draw):
    browser.open(draw("empty.html", interval(0, {})))
    assert complaints(browser) == []
    deep = interval(0, {stack(*[PRICE] * 600): 750}, map_full=250)
    browser.open(draw("lossy.html", deep, flags=["--allow-lossy"]))
    assert "LOSSY: 250 of 1,000" in text(browser, "header")
    assert hovered(browser, 0.1, 1).startswith("[dropped]\n25.0%")
    assert complaints(browser) == []


def test_each_language_has_a_colour_that_the_legend_gives(browser, draw):
    kinds = ["java", "javascript", "php", "ruby", "tomorrows"]
    counts = {
        stack(Frame(kind, FrameKind(kind), file=f"/app/a.{kind}"), MAIN): 10 for kind in kinds
    }
    browser.open(draw("flame.html", interval(0, counts)))
    items = "[...document.querySelectorAll('#legend li')]"
    swatches = browser.value(f"{items}.map(li => [li.innerText, li.style.background])")
    legend = {label: [*map(int, re.findall(r"\d+", rgb))] for label, rgb in swatches}
    assert list(legend) == [*kinds, "native"]

    def hue(rgb):
        return colorsys.rgb_to_hsv(*rgb)[0]

    for at, kind in enumerate(kinds):
        share = (at + 0.5) / len(kinds)
        drawn = hue(colour(browser, share, 3))
        assert min(legend, key=lambda label: abs(hue(legend[label]) + 0.018 - drawn)) == kind
        assert hovered(browser, share, 3).endswith(f"{kind}, a.{kind}")
    assert complaints(browser) == []
    picture = ET.parse(draw("flame.svg", interval(0, counts)))
    assert len({swatch.get("fill") for swatch in picture.iterfind("{*}path")}) == len(legend)


def replicas(count, frequency_hz, seconds, shares):
    """Each pod uses half a core."""
    counts = {
        each.labelled(namespace="shop", pod=f"pod-{number}"): round(
            share * frequency_hz * seconds / 2
        )
        for number in range(count)
        for each, share in shares.items()
    }
    return replace(interval(0, counts, frequency_hz), duration_ns=seconds * 10**9)


def test_a_difference_allows_for_rate_length_replicas_and_build(browser, draw):
    rebuilt = [frame._replace(build_id="beef", offset=7) for frame in (PRICE, MAIN)]
    base = replicas(
        2, 20, 60, {stack(PRICE, MAIN): 0.5, stack(VFS_READ, MAIN): 0.25, stack(TAX, MAIN): 0.25}
    )
    after = replicas(5, 100, 10, {stack(*rebuilt): 0.5, stack(VFS_READ, MAIN): 0.5})
    table = json.loads(draw("d.json", after, base=[base], flags=["--json"]).read_text())
    moves = {f["name"]: round(f["selfShare"] - f["baseSelfShare"], 9) for f in table["functions"]}
    assert moves == {"vfs_read": 0.25, "tax": -0.25, "price": 0, "main": 0}
    assert table["coresPerReplica"] == table["baseCoresPerReplica"] == 0.5
    assert (
        "shop;main;tax 625 0\n"
        in draw("d", after, base=[base], flags=["--format=folded"]).read_text()
    )

    browser.open(draw("diff.html", after, base=[base]))
    assert "25.0% in the base: +25.0 points" in hovered(browser, 0.7, 3)
    assert len(set(colour(browser, 0.3, 3))) == 1
    assert colour(browser, 0.7, 3)[0] > colour(browser, 0.7, 3)[2]
    browser.value("document.querySelector('#swap').click()")
    assert hovered(browser, 0.6, 3).startswith("tax\n0.0%")


def test_the_svg_has_each_frame_at_its_width(draw):
    boxes = {
        title.text.partition(":")[0]: float(box.get("width"))
        for box in ET.parse(draw("flame.svg", interval(0, SHOP))).iterfind("{*}rect")
        for title in box
    }
    assert boxes["vfs_read"] / boxes["main"] == pytest.approx(0.5, abs=0.002)
    assert boxes["tax"] / boxes["main"] == pytest.approx(0.2, abs=0.002)


def test_speedscope_has_a_timeline_for_each_thread_with_its_gaps(draw):
    at = [START_NS + milliseconds * 10**6 for milliseconds in (10, 20, 100)]
    timeline = {
        stack(PRICE, MAIN): [(at[0], 7), (at[2], 7)],
        stack(TAX, MAIN): [(at[1], 7), (at[1], 8)],
    }
    output = draw("p.json", streamed(0, timeline, 100), flags=["--format=speedscope"])
    document = json.loads(output.read_text())
    names = [frame["name"] for frame in document["shared"]["frames"]]
    whole, first, second = (
        [
            (path and names[path[-1]], ns // 10**6)
            for path, ns in zip(p["samples"], p["weights"], strict=True)
        ]
        for p in document["profiles"]
    )
    assert sorted(whole) == [("price", 20), ("tax", 20)]
    assert first == [("price", 10), ("tax", 10), ([], 70), ("price", 10)]
    assert second == [([], 10), ("tax", 10)]
