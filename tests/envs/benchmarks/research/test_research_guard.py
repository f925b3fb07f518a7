"""Tests the guard against private addresses.

Addresses outside loopback appear here only as arguments of the check, which opens no connection.
"""

import asyncio
import json
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from counterturn.envs.benchmarks.research.pages import Allowance, Unreadable, parse_url
from counterturn.envs.benchmarks.research.web.fetch import Web
from counterturn.envs.benchmarks.research.web.guard import REFUSAL, Guard

from support.research import act, playing, redirect, require_chromium, seen, serving, web_keys, write_questions

NAMESPACE = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "--"]
INSIDE = """127.0.0.1 127.9.9.9 0.0.0.0 0 10.0.0.1 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200 168.63.129.16
192.0.0.192 198.18.0.1 224.0.0.1 255.255.255.255 127.1 2130706433 0x7f000001 0177.0.0.1 0xa9.0xfe.43518 127.0.0.1.
\uff11\uff12\uff17.0.0.1 127\u30020\u30020\u30021 [::1] [::] [fe80::1] [fe80::1%25eth0] [fd00:ec2::254]
[fec0::1] [ff02::1] [::ffff:127.0.0.1] [::ffff:a9fe:a9fe] [::127.0.0.1] [64:ff9b::a00:1] [64:ff9b:1::1]
[2002:7f00:1::] [2001::1]"""


class Names:
    """A resolver that gives the next of its lists of addresses for any name."""

    def __init__(self, *answers):
        self.answers = list(answers)

    async def resolve(self, host, port, family):
        entry = {"hostname": host, "port": port, "family": socket.AF_INET, "proto": 0, "flags": socket.AI_NUMERICHOST}
        return [entry | {"host": address} for address in self.answers.pop(0)]


def check(host, *allowed):
    Guard(allowed).check_literal(parse_url(f"http://{host}/").raw_host)


@pytest.mark.parametrize("host", INSIDE.split())
def test_an_inside_address_is_refused_in_any_spelling(host):
    with pytest.raises(Unreadable, match="private or local"):
        check(host)


def test_public_and_allowed_addresses_pass_and_their_neighbours_do_not():
    for host in ("93.184.216.34", "[2606:2800:220:1::1]", "[::ffff:93.184.216.34]", "10.2.3.4", "[::ffff:10.2.3.4]"):
        check(host, "10.2.0.0/16")
    for host in ("10.3.0.1", "127.0.0.1", "1.2.3.4.5"):
        with pytest.raises(Unreadable):
            check(host, "10.2.0.0/16")


def test_this_machines_own_public_addresses_are_refused(monkeypatch):
    listed = {socket.AF_INET: "93.184.216.34", socket.AF_INET6: "2606:2800:220:1::1", -1: "02:00:00:00:00:01"}
    interface = [SimpleNamespace(family=family, address=address) for family, address in listed.items()]
    monkeypatch.setattr("psutil.net_if_addrs", lambda: {"eth0": interface})
    for host in ("93.184.216.34", "[::ffff:93.184.216.34]", "[2606:2800:220:1::1]"):
        with pytest.raises(Unreadable, match="private or local"):
            check(host)
    check("93.184.216.35")
    check("93.184.216.34", "93.184.216.34")


def test_a_name_is_refused_if_any_of_its_addresses_is_inside():
    guard = Guard((), Names(["93.184.216.34"], ["93.184.216.34", "10.0.0.1"], ["::ffff:127.0.0.1"]))
    assert [result["host"] for result in asyncio.run(guard.resolve("a.invalid", 80))] == ["93.184.216.34"]
    for _ in range(2):
        with pytest.raises(Unreadable, match="private or local"):
            asyncio.run(guard.resolve("a.invalid", 80))


@pytest.mark.parametrize(
    "text", ["file:///etc/hostname", "ftp://a/", "data:,x", "javascript:1", "view-source:http://a", "http://u:p@a/"]
)
def test_only_plain_http_and_https_are_addresses(text):
    with pytest.raises(Unreadable, match=r"http://|password"):
        parse_url(text)


@given(st.sampled_from(["", "http://", "http://a", "http://[", "http://a:"]), st.text("a1.:/@[]%\\#?\x00 \u00fc-xn"))
@example("http://", "@[%25]]@")
@example("http://", "[::1\u00fc1]")
def test_any_text_is_an_address_in_its_one_spelling_or_is_refused(start, rest):
    try:
        url = str(parse_url(start + rest))
    except Unreadable:
        return
    assert url.startswith("http://") and str(parse_url(url)) == url


def test_the_connection_goes_to_the_address_that_was_checked():
    """The name is rebound to a forbidden server after its first look-up."""
    with serving({"/": "near"}) as near, serving({"/": "far"}, "127.0.0.2", near.port) as far:
        web, url = Web(["127.0.0.1"], Names(["127.0.0.1"], ["127.0.0.2"])), parse_url(f"http://a.invalid:{near.port}")
        assert asyncio.run(web.get(url, Allowance(100))).body == b"near"
        with pytest.raises(Unreadable, match="private or local"):
            asyncio.run(web.get(url, Allowance(100)))
    assert far.connections == 0


def test_loopback_is_refused_until_the_user_allows_it(tmp_path):
    with serving({"/": "Hello."}) as site:
        with playing(tmp_path, **web_keys(tmp_path, site) | {"allow_networks": ()}) as environment:
            for host in ("127.0.0.1", "2130706433", "[::ffff:127.0.0.1]"):
                assert REFUSAL in seen(act(environment, f"fetch[http://{host}:{site.port}/]"))
        assert site.connections == 0
        with playing(tmp_path, **web_keys(tmp_path, site)) as environment:
            assert seen(act(environment, f"fetch[{site.url}]")).endswith("Hello.")


def test_each_redirect_is_checked(tmp_path):
    with (
        serving(host="127.0.0.2") as far,
        serving() as near,
        playing(tmp_path, **web_keys(tmp_path, near)) as environment,
    ):
        near.pages |= {"/a": redirect("/b"), "/b": redirect(far.url), "/c": redirect(f"file://{tmp_path}")}
        assert REFUSAL in seen(act(environment, f"fetch[{near.url}/a]"))
        assert "http://" in seen(act(environment, f"fetch[{near.url}/c]"))
    assert (len(near.requests), far.connections) == (3, 0)


def test_a_local_corpus_gives_nothing_from_outside_itself(tmp_path):
    (corpus := tmp_path / "site").mkdir()
    for path in (tmp_path / "outside.html", corpus / ".hidden.html"):
        path.write_text("The secret is Lima.")
    (corpus / "index.html").write_text("Welcome.")
    (corpus / "link.html").symlink_to(tmp_path / "outside.html")
    (corpus / "up").symlink_to(tmp_path)
    (corpus / "alias.html").symlink_to("index.html")
    with serving({"/": "Lima"}) as site, playing(tmp_path, corpus=corpus, data=write_questions(corpus)) as environment:
        paths = ["../outside.html", "%2e%2e/outside.html", "..%2Foutside.html", "link.html", "up/outside.html"]
        for address in (*paths, f"{tmp_path}/outside.html", ".hidden.html", "questions.jsonl"):
            assert seen(act(environment, f"fetch[{address}]")).endswith("no such page (HTTP 404).")
        assert "Only pages under http://site.test/" in seen(act(environment, f"fetch[{site.url}]"))
        assert seen(act(environment, "search[secret]")) == "The search found nothing."
        assert seen(act(environment, "fetch[alias.html]")) == "Page: http://site.test/alias.html\nWelcome."
    assert site.connections == 0


@pytest.mark.slow
def test_a_page_reaches_nothing_forbidden_and_the_browser_nothing_at_all(tmp_path):
    """Runs in a network namespace with only loopback, so that a call that should not be made goes nowhere."""
    require_chromium()
    if not (shutil.which("strace") and shutil.which("unshare") and subprocess.call([*NAMESPACE, "true"]) == 0):
        pytest.skip("Needs strace and the right to make a namespace")
    tracer = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o"]
    command = [*NAMESPACE, *tracer, tmp_path / "trace", sys.executable, "-m", "support.research_prowler", tmp_path]
    result = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[3], timeout=300))
    assert result["seen"].startswith("Page: Prowler")
    assert {"page", "frame", "DedicatedWorkerGlobalScope"} <= set(result["ran"])
    assert (result["reached"], result["posts"]) == (0, 0)
    calls = re.findall(r'_port=htons\((\d+)\).*?"([\d.:a-f]+)"', (tmp_path / "trace").read_text())
    assert {f"{host}:{port}" for port, host in calls} == {re.search(r"127[\d.:]+", result["seen"])[0]}
