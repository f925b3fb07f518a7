"""An OpenAI-compatible server that answers every request after the same delay, in a process of its own.

It shares the cores with the run that it is to time, as a real user's server would not. So it speaks just enough
HTTP/1.1, with kept connections and `Content-Length`, and needs half of the processor time that `simulators` does.
"""

import asyncio
import itertools
import json
import re
import subprocess
import sys
from contextlib import contextmanager

HEAD = re.compile(rb"POST /v1/chat/completions HTTP/1\.1\r\n.*?^content-length: *(\d+)\r\n", re.I | re.S | re.M)
RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
USAGE = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}


@contextmanager
def slow_user(seconds, most_busy):
    """Yields the overrides that give the role `user` this server, which may have `most_busy` requests at once."""
    command = [sys.executable, "-I", __file__, str(seconds)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield ["llm.user.model=scripted", f"llm.user.url=http://127.0.0.1:{int(server.stdout.readline())}/v1"]
        assert 0 < int(server.communicate()[0]) <= most_busy


class Connection(asyncio.Protocol):
    numbers = itertools.count()
    busy = most_busy = 0

    def __init__(self, seconds):
        self.seconds, self.received = seconds, b""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.received += data
        head, ended, body = self.received.partition(b"\r\n\r\n")
        if ended and len(body) == int(HEAD.match(head + ended)[1]):
            self.received = b""
            assert json.loads(body)["messages"]
            Connection.busy += 1
            Connection.most_busy = max(Connection.most_busy, Connection.busy)
            asyncio.get_running_loop().call_later(self.seconds, self.reply)

    def reply(self):
        Connection.busy -= 1
        # No cache of rendered text can help.
        message = {"role": "assistant", "content": f"Reply number {next(self.numbers)}."}
        body = json.dumps({"choices": [{"message": message, "finish_reason": "stop"}], "usage": USAGE}).encode()
        self.transport.write(RESPONSE % (len(body), body))


async def serve(seconds):
    """Prints its port, serves until its standard input ends, and prints the most requests that it had at once."""
    server = await asyncio.get_running_loop().create_server(lambda: Connection(seconds), "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)
    print(Connection.most_busy)


if __name__ == "__main__":
    asyncio.run(serve(float(sys.argv[1])))
