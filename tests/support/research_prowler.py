"""Renders a page that tries each way to a forbidden server on loopback, and prints what got through."""

import json
import socket
import sys
from contextlib import suppress
from pathlib import Path

from support.research import act, playing, redirect, seen, serving, web_keys

SCRIPT = {"Content-Type": "text/javascript"}
WORKER = (
    "fetch('FAR/worker').catch(() => {}); new WebSocket('ws://HOST/worker'); fetch('/ran?' + self.constructor.name)"
)
PAGE = """<title>Prowler</title>
<link rel="stylesheet" href="FAR/style"><link rel="preconnect" href="FAR"><link rel="prefetch" href="FAR/prefetch">
<link rel="dns-prefetch" href="http://name.invalid"><script src="FAR/script"></script>
<script type="speculationrules">{"prefetch": [{"urls": ["FAR/next"]}], "prerender": [{"urls": ["FAR/next"]}]}</script>
<img src="FAR/image"><img src="/bounce"><iframe src="FAR/frame"></iframe><iframe src="/bounce"></iframe>
<iframe src="/inner"></iframe><object data="FAR/object"></object><video src="FAR/video" autoplay muted></video>
<script>
for (const attempt of [
  () => fetch("FAR/fetch", {mode: "no-cors", keepalive: true}),
  () => navigator.sendBeacon("FAR/beacon", "x"),
  () => fetch("/change", {method: "POST"}),
  () => new EventSource("FAR/events"),
  () => new WebSocket("ws://HOST/socket"),
  () => new WebTransport("https://HOST/transport"),
  () => new Worker("/worker.js"),
  () => new SharedWorker(URL.createObjectURL(new Blob([`WORKER`]))),
  () => ServiceWorkerContainer.prototype.register.call(navigator.serviceWorker, "/worker.js"),
  () => open("FAR/popup"),
  () => {
    const urls = ["stun:HOST", "turn:HOST", "turn:HOST?transport=tcp"];
    window.peer = new RTCPeerConnection({iceServers: [{urls, username: "a", credential: "b"}]});
    peer.createDataChannel("");
    peer.setLocalDescription();
  },
]) try { attempt() } catch {}
fetch("/ran?page");
</script><img src="/slow">"""


def main(folder):
    with serving() as near, serving(host="127.0.0.2") as far, socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.2", far.port))

        def filled(text):
            return text.replace("WORKER", WORKER).replace("FAR", far.url).replace("HOST", f"127.0.0.2:{far.port}")

        near.pages |= {
            "/": filled(PAGE),
            "/inner": filled("<img src='FAR/inner'><img src='/ran?frame'>"),
            "/worker.js": (200, SCRIPT, filled(WORKER)),
            "/bounce": redirect(f"{far.url}/bounced"),
            "/slow": lambda _: str(near.closing.wait(2)),
        }
        with playing(folder, mode="snapshot", page_seconds=120, **web_keys(folder, near)) as environment:
            step = act(environment, f"fetch[{near.url}]")
        datagram = b""
        with suppress(BlockingIOError):
            datagram = udp.recv(100, socket.MSG_DONTWAIT)
    result = {
        "seen": seen(step),
        "reached": far.connections + len(datagram),
        "ran": sorted({request.path[5:] for request in near.asked("/ran")}),
        "posts": len(near.asked("/change")),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
