"""Tests what `fetch` shows of good and bad pages, in a real browser, and what the cache keeps."""

import gzip
import io
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from PIL import Image

from counterturn.envs.benchmarks.research.corpus import open_folder
from counterturn.envs.benchmarks.research.text import parse
from counterturn.envs.benchmarks.research.web import browser
from counterturn.envs.benchmarks.research.web.cache import BLOCK, SUBFOLDERS, Cache
from counterturn.envs.benchmarks.research.web.slices import spans
from counterturn.envs.core.errors import RunError

from support.research import HTML, act, playing, redirect, require_chromium, seen, serving, web_keys, write_questions

pytestmark = pytest.mark.slow

RED, BLUE = (255, 0, 0), (0, 0, 255)
BANDS = '<body style="margin:0"><div style="height:{}px;background:linear-gradient(red 19900px,blue 19900px,lime)">'
BOX = '<body style="margin:0"><div id="box" style="height:200px;background:red"></div>'


@pytest.fixture
def site():
    with serving() as server:
        yield server


@pytest.fixture
def fetch(tmp_path, site):
    """Gives `fetch(path, **keys)`, which uses a new instance each time. All stay open, and so share a browser."""
    with ExitStack() as stack:

        def fetched(path, **keys):
            if keys.get("mode"):
                require_chromium()
            environment = stack.enter_context(playing(tmp_path, **common | keys))
            return act(environment, f"fetch[{site.url}{path}]")

        common = web_keys(tmp_path, site)
        yield fetched


def images(step):
    return [Image.open(io.BytesIO(file)) for file in step.observation[0]["images"]]


def browsers():
    """Returns this process's browsers, each of which runs under a Playwright driver."""
    drivers = [
        child for child in psutil.Process().children() if child.status() != "zombie" and "run-driver" in child.cmdline()
    ]
    return [child for driver in drivers for child in driver.children() if child.status() != "zombie"]


def test_slices_overlap_and_cover_the_page():
    assert spans(4480, 4480, 112) == [(0, 4480)]
    assert spans(4481, 4480, 112) == [(0, 4480), (4368, 4481)]
    assert spans(50, 4480, 112) == [(0, 50)]


def test_a_page_of_100_000_pixels_is_cut_and_says_so(site, fetch):
    site.pages["/"] = BANDS.format(100_000)
    step = fetch("/", mode="snapshot", page_seconds=120)
    assert seen(step) == f"Page: {site.url}/\nThe page is 100,000 pixels high. Only the top 20,000 are shown."
    slices = images(step)
    assert [image.size for image in slices] == [(896, 3136)] * 4 + [(896, 1770)]
    assert slices[4].getpixel((400, 1690)) == RED
    assert slices[4].getpixel((400, 1710)) == pytest.approx(BLUE, abs=2)


@pytest.mark.parametrize("keys", [{}, {"mode": "snapshot"}])
def test_a_bad_page_gives_a_short_true_observation_and_no_evidence(site, fetch, keys):
    bomb = (200, HTML | {"Content-Encoding": "gzip"}, gzip.compress(b" " * 3_000_000))
    cases = {
        "/never": (site.hang, "It did not load within 0.3 seconds."),
        "/gone": ((404, HTML, "Gone."), "The server answered with HTTP 404."),
        "/loop": (redirect("/loop"), "It redirects in a loop, or more than 10 times."),
        "/paper": ((200, {"Content-Type": "application/pdf"}, "x"), "It is a PDF file, which fetch cannot show."),
        "/disguised": ("%PDF-1.7", "It is a PDF file, which fetch cannot show."),
        "/zip": ((200, {"Content-Type": "application/zip"}, ""), "It is a file of type application/zip, which fetch"),
        "/bomb": (bomb, "It is larger than the limit of 1 MB."),
        "/short": ((200, {"Content-Length": "99"}, "x"), "The server's reply was broken off or malformed."),
    }
    for path, (page, reason) in cases.items():
        site.pages[path] = page
        step = fetch(path, page_seconds=0.3 if path == "/never" else 30, page_bytes=10**6, **keys)
        assert seen(step).startswith(f"The page could not be read. {reason}")
        assert (step.info["evidence"], step.done, "images" in step.observation[0]) == ([], False, False)


def test_pages_that_hang_or_leave_in_the_browser(site, fetch):
    site.pages |= {
        "/hang": site.hang,
        "/data": "blue",
        "/built": f"{BOX}<script>fetch('/data').then(r => r.text()).then(t => box.style.background = t)</script>",
        "/stalled": f'<script src="/hang"></script>{BOX}',
        "/spinning": "<script>while (true);</script>",
        "/leaving": f"{BOX}<script>location = '/missing'</script>",
    }
    (built,) = images(fetch("/built", mode="snapshot"))
    assert (built.size, built.getpixel((9, 9))) == ((896, 151), BLUE)
    with ThreadPoolExecutor(3) as pool:
        stalled, spinning, leaving = pool.map(
            lambda path: fetch(path, mode="snapshot", page_seconds=10), ("/stalled", "/spinning", "/leaving")
        )
    assert seen(stalled).endswith("too slow or too large, and are missing.")
    assert images(stalled)[0].getpixel((9, 9)) == images(leaving)[0].getpixel((9, 9)) == RED
    assert seen(spinning) == "The page could not be read. It did not finish loading within 10 seconds."


@pytest.mark.parametrize("trouble", ["killed", "driver killed", "frozen"])
def test_a_dead_browser_is_replaced_and_its_page_is_shown(site, fetch, trouble, monkeypatch):
    def harm(request):
        del site.pages["/harm"]
        (process,) = browsers()
        victim = process.parent() if trouble == "driver killed" else process
        victim.send_signal(signal.SIGSTOP if trouble == "frozen" else signal.SIGKILL)
        monkeypatch.setattr(browser, "ANSWER_SECONDS", 1)
        harmed.append(process)
        return ""

    harmed, site.pages = [], {"/": f'{BOX}<img src="/harm">', "/harm": harm}
    start = browser.Browser._start
    monkeypatch.setattr(browser.Browser, "_start", lambda self: setattr(browser, "ANSWER_SECONDS", 20) or start(self))
    seconds = 10 if trouble == "frozen" else 60  # A frozen browser is noticed only when this time is up.
    assert images(fetch("/", mode="snapshot", page_seconds=seconds))[0].getpixel((9, 9)) == RED
    assert len(browsers()) == len(harmed) == 1 and browsers() != harmed


def test_a_page_that_kills_each_browser_is_unreadable_and_a_browser_that_dies_on_any_page_is_a_fault(
    site, fetch, monkeypatch
):
    def kill(*_):
        for process in browsers():
            process.kill()
        return ""

    async def dying(visit, context):
        return kill() or await attempt(visit, context)

    site.pages = {"/": f'{BOX}<img src="/kill">', "/kill": kill, "/plain": BOX}
    assert seen(fetch("/", mode="snapshot")) == "The page could not be read. It makes the browser crash."
    attempt = browser._attempt
    monkeypatch.setattr(browser, "_attempt", dying)
    with pytest.raises(RunError, match="even on an empty page"):
        fetch("/plain", mode="snapshot")


def test_a_full_disk_under_the_cache_is_a_fault_and_no_loss(site, fetch, monkeypatch):
    site.pages = {"/": BOX}
    fetch("/missing")
    monkeypatch.setattr(Path, "write_bytes", lambda _, content: os.write(full.fileno(), content))
    with Path("/dev/full").open("wb") as full, pytest.raises(RunError, match="No space left"):
        fetch("/")


def test_instances_share_one_browser_within_its_bound_and_the_last_ends_it(tmp_path, site):
    require_chromium()
    busy, most = [], []

    def part(request):
        busy.append(request)
        most.append(len(busy))
        site.closing.wait(0.7)
        busy.remove(request)
        return ""

    site.pages |= {"/part": part, "/": "<img src=/part>"}
    keys = web_keys(tmp_path, site) | {"mode": "snapshot", "renders": 1}
    with ExitStack() as stack, ThreadPoolExecutor(3) as pool:
        players = [stack.enter_context(playing(tmp_path, **keys)) for _ in range(3)]
        steps = list(pool.map(act, players, [f"fetch[{site.url}/?{number}]" for number in range(3)]))
        assert all(step.info["evidence"] for step in steps) and most == [1, 1, 1]
        assert len(browsers()) == 1
    assert browsers() == [] and "research" not in [thread.name for thread in threading.enumerate()]


def test_a_local_page_gets_its_own_parts_and_no_others(tmp_path, site):
    require_chromium()
    (corpus := tmp_path / "site").mkdir()
    (corpus / "own.css").write_text("#box {background: blue !important}")
    (outside := tmp_path / "outside.css").write_text("#box {background: lime !important}")
    (corpus / "link.css").symlink_to(outside)
    links = ("own.css", "../outside.css", "link.css", outside.as_uri(), f"{site.url}/outside.css")
    (corpus / "index.html").write_text("".join(f'<link rel="stylesheet" href="{link}">' for link in links) + BOX)
    with playing(tmp_path, corpus=corpus, data=write_questions(tmp_path), mode="snapshot") as environment:
        step = act(environment, "fetch[http://site.test]")
    assert (images(step)[0].getpixel((9, 9)), site.connections) == (BLUE, 0)
    assert step.info["evidence"] == ["fetch:http://site.test/index.html"]


def test_a_changing_page_is_the_same_evidence_by_every_address(site, fetch):
    site.pages |= {"/news": lambda _: f"Edition {len(site.requests)}", "/old": redirect("/news")}
    with ThreadPoolExecutor(4) as pool:
        steps = list(pool.map(fetch, ("/news", "/news#top", "/x/../news", "/news")))
    assert len(site.requests) == 1
    for step in (*steps, fetch("/old")):
        assert (seen(step), step.info["evidence"]) == (f"Page: {site.url}/news\nEdition 1", [f"fetch:{site.url}/news"])
    assert seen(fetch("/news", max_characters=3)).endswith("Edi\n(These are the first 3 of the page's 9 characters.)")


def test_a_failure_is_remembered_for_a_while_only(site, fetch):
    site.pages["/"] = (503, HTML, "")
    assert "HTTP 503" in seen(fetch("/"))
    site.pages["/"] = "Back."
    assert "HTTP 503" in seen(fetch("/"))
    assert seen(fetch("/", retry_seconds=0)).endswith("Back.")


def test_a_page_with_a_part_unavailable_says_so_and_is_rendered_again_later(site, fetch):
    site.pages |= {"/": f'<link rel="stylesheet" href="/style"><img src="/none">{BOX}', "/style": (503, HTML, "")}
    first = fetch("/", mode="snapshot")
    site.pages["/style"] = (200, {"Content-Type": "text/css"}, "#box {background: blue !important}")
    assert seen(first).endswith("are missing.") and fetch("/", mode="snapshot") == first
    for _ in range(2):
        whole = fetch("/", mode="snapshot", retry_seconds=0)
        assert (seen(whole), images(whole)[0].getpixel((99, 99))) == (f"Page: {site.url}/", BLUE)
    assert len(site.asked("/")) == 2


def test_an_edit_makes_another_corpus_even_if_size_and_date_stay(tmp_path):
    (page := tmp_path / "page.html").write_text("old")
    before, status = open_folder(tmp_path).identity, page.stat()
    assert open_folder(tmp_path).identity == before
    while page.stat().st_ctime_ns == status.st_ctime_ns:  # The file system's clock is coarse.
        page.write_text("new")
    os.utime(page, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert open_folder(tmp_path).identity != before


def test_the_cache_keeps_to_its_size_and_keeps_what_is_in_use(tmp_path):
    cache = Cache(tmp_path, 0, 2 * SUBFOLDERS * BLOCK)
    for subfolder in range(SUBFOLDERS):
        (tmp_path / f"{subfolder:02x}").mkdir()
        (tmp_path / f"{subfolder:02x}" / "notes.txt").touch()
    for number in range(1500):
        assert cache.get("favourite", lambda number=number: {"made": number}) == {"made": 0}
        cache.get(str(number), lambda: {"made": 0})
    assert SUBFOLDERS < sum(not file.suffix for file in tmp_path.glob("*/*")) <= 2 * SUBFOLDERS
    assert len(list(tmp_path.glob("*/notes.txt"))) == SUBFOLDERS


def test_racing_processes_make_an_entry_once_and_a_torn_one_is_made_again(tmp_path):
    context, cache = multiprocessing.get_context("fork"), Cache(tmp_path, 0, 10**9)
    start, results = context.Barrier(4), context.Queue()

    def race():
        start.wait()
        results.put(cache.get("key", lambda: {"writer": os.getpid(), "waited": threading.Event().wait(0.2)})["writer"])

    racers = [context.Process(target=race) for _ in range(4)]
    for racer in racers:
        racer.start()
    assert len({results.get(timeout=60) for _ in racers}) == 1
    for racer in racers:
        racer.join()
    (path,) = (file for file in tmp_path.glob("*/*") if not file.suffix)
    path.write_bytes(path.read_bytes()[:-3])
    assert cache.get("key", lambda: {"writer": 0}) == {"writer": 0}


def test_text_keeps_rows_code_and_labels_and_drops_what_is_unseen():
    document = parse(
        "<title>A  &amp; B</title><style>p{}</style><p>One <b>bo</b>ld\nword<script>x</script><p hidden>no"
        "<div style='display: none'><p>no</div><table><tr><th>Year<th>Ships<tr><td>1990<td><p>4</table>"
        "<pre>if a:\n  b</pre><svg><title>tip</title><text>x</text><text>y</text></svg><img alt='A map'>"
    )
    assert document.title == "A & B"
    assert document.text == "One bold word\nYear | Ships\n1990 | 4\nif a:\n  b\nx y\n[image: A map]"
    assert parse("").text == "" and parse("<div>" * 5000 + "deep").text == "deep"
    assert parse(f"<img src='{'x' * 11_000_000}'>after").text == "after"


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("text/html; charset=gbk", "北京".encode("gbk")),
        ("text/html", '<meta charset="gbk">北京'.encode("gbk")),
        ("text/html", "北京".encode("utf-16")),
        ("text/html", "北京".encode()),
        ("text/plain; charset=nonsense", "北京".encode()),
    ],
)
def test_a_page_is_read_in_its_own_encoding(site, fetch, content_type, body):
    site.pages["/"] = (200, {"Content-Type": content_type}, body)
    assert seen(fetch("/")).endswith("\n北京")
