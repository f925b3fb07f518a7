"""Tests ColBench's page track, in a real Chromium."""

import base64
import dataclasses
import io
import json
import select
import socket
import sys

import pytest
from PIL import Image

from counterturn.envs.benchmarks.colbench import frontend
from counterturn.envs.benchmarks.colbench.examples import PAGES
from counterturn.envs.benchmarks.colbench.game import ColBench
from counterturn.envs.benchmarks.colbench.similarity import similarity
from counterturn.envs.core.errors import InputError
from counterturn.envs.jail.run import Jail, JailError, JailResult

from support.hostile import RIGHT, answer, say, write_tasks
from support.scripted_user import ScriptedUser

pytestmark = pytest.mark.slow

BAKERY = PAGES[0].reference


def picture(ground, *boxes):
    image, file = Image.new("RGB", (1280, 1024), ground), io.BytesIO()
    for colour, box in boxes:
        image.paste(colour, box)
    image.save(file, "PNG")
    return file.getvalue()


def test_similarity_falls_with_distance_and_is_0_for_any_blank_page():
    wanted, near, far = (picture("white", ("navy", (0, top, 1280, top + 256))) for top in (0, 16, 128))
    assert 1 == similarity(wanted, wanted) > similarity(near, wanted) > 0.9
    assert similarity(far, wanted) == pytest.approx(0.5)
    assert [similarity(picture(colour), wanted) for colour in ("white", "navy", "gray")] == [0, 0, 0]


def test_a_page_is_found_whole_cut_off_or_as_a_fragment():
    assert (
        frontend.page_in("So:\n```html\n<!DOCTYPE html><HTML><body>a</body></html>\n```")
        == "<HTML><body>a</body></html>"
    )
    assert frontend.page_in("So: <body><p>a") == "<body><p>a"
    assert frontend.page_in("Is it an <h1>?") is None
    assert [frontend.fragment_in(text) for text in ("So: <h1>a</h1>.", "2 > 1 < 3")] == ["<h1>a</h1>", None]


def test_the_reference_page_scores_1_and_others_less():
    game = ColBench(track="frontend")
    assert game.tasks("train") and game.tasks("test")
    same, blue, nothing = (
        answer(game, text) for text in (f"```html\n{BAKERY}\n```", BAKERY.replace("saddlebrown", "blue"), ":")
    )
    assert 1 == same.reward > blue.reward > nothing.reward == 0
    assert (same.success, blue.success) == (True, False)


def test_the_user_sees_both_pages_and_the_last_draft_stands():
    game = ColBench(track="frontend")
    user = ScriptedUser(game, "Brown, please.")
    game.reset(0, 0)
    step = say(game, f"Like this? {BAKERY.replace('saddlebrown', 'blue')}")
    assert step.observation == [{"role": "user", "content": "Brown, please."}]
    parts = user.heard[0][-1]["content"]
    pngs = [base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in parts if "image_url" in part]
    assert [Image.open(io.BytesIO(png)).getpixel((5, 5))[:3] for png in pngs] == [(139, 69, 19), (0, 0, 255)]
    assert parts[-1]["text"].endswith("Like this? [a new draft]")
    assert say(game, "I WANT TO ANSWER: that one").reward == similarity(pngs[1], pngs[0])


def test_a_text_only_user_reads_the_source():
    game = ColBench(track="frontend", user_sees="source")
    user = ScriptedUser(game, "No.")
    game.reset(0, 0)
    say(game, "<body>Cakes" + "!" * 99_999)
    heard = user.heard[0][-1]["content"]
    assert BAKERY in heard and "<body>Cakes" in heard and len(heard) < 10_000


def test_a_page_runs_no_script_and_reaches_no_file_or_server_but_gets_the_stylesheet(tmp_path):
    style = "div { height: 300px; background: teal }"
    (sheet := tmp_path / "site.css").write_text(style)
    (data := tmp_path / "pages.jsonl").write_text(
        json.dumps({"problem_description": "A banner.", "ground_truth": f"<style>{style}</style><div></div>"})
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/"
        page = (
            f'<html><link rel="stylesheet" href="{sheet.as_uri()}"><link rel="stylesheet" href="{address}">'
            f'<script>document.write("<style>{style}</style>")</script><div></div></html>'
        )
        assert answer(ColBench(track="frontend", data=data), page).reward == 0
        assert answer(ColBench(track="frontend", data=data, stylesheet=sheet), page).reward == 1
        assert select.select([server], [], [], 0)[0] == []


def test_a_page_is_blamed_for_a_limit_but_not_for_a_broken_browser(monkeypatch):
    game = ColBench(track="frontend")
    assert answer(game, "").reward == 0  # The reference's screenshot is kept from here on.
    monkeypatch.setattr(frontend, "LIMITS", dataclasses.replace(frontend.LIMITS, memory=2**25))
    step = answer(game, BAKERY)
    assert (step.reward, step.truncated, step.info["limit"]) == (0, True, "memory")
    monkeypatch.setattr(Jail, "run", lambda *_: JailResult(b"", b"a library is missing", None))
    with pytest.raises(JailError, match="a library is missing"):
        answer(game, BAKERY)


def test_what_is_missing_is_named_at_start_up(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="apt-get install chromium"):
        ColBench(track="frontend", chromium="no-such-browser")
    with pytest.raises(InputError, match="cannot render an empty page"):
        ColBench(track="frontend", chromium="false")
    with pytest.raises(InputError, match=r"env\.track=backend"):
        ColBench(track="frontend", data=write_tasks(tmp_path / "tasks.jsonl", RIGHT))
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(InputError, match=r"pip install 'counterturn\[colbench\]'"):
        ColBench(track="frontend", chromium="another-browser")
