"""An OpenAI-style server on loopback whose steady state is known. It prints its address.

    python benchmarks/queueing_server.py --slots 4 --ttft 50 --itl 50

Times are milliseconds. A request waits for a slot, then for its prefill, and then gets its tokens. The server keeps its
own calendar, so a late wake-up delays one chunk and nothing after it.
"""

import argparse
import asyncio
import contextlib
import heapq
import json
import random

CHUNK = b'data: {"choices":[{"delta":{"content":" word"}}]}\n\n'


class Engine:
    def __init__(self, options):
        self.options = options
        self.random = random.Random(options.seed)
        self.slots_free_at = [0.0] * options.slots
        self.prefill_free_at = 0.0
        self.requests = 0
        self.running = 0

    def token_times(self, now, tokens):
        """Book a request, and return the time of each of its tokens."""
        options = self.options
        self.requests += 1
        start = max(now, heapq.heappop(self.slots_free_at)) if options.slots else now
        if options.prefill:
            start = self.prefill_free_at = max(start, self.prefill_free_at) + options.prefill / 1e3
        is_tail = options.tail_every and self.requests % options.tail_every == 0
        ttft = options.tail_ttft if is_tail else options.ttft
        gap = options.itl + options.itl_per_request * self.running
        scale = self.random.uniform(1 - options.jitter, 1 + options.jitter) / 1e3
        times = [
            start + scale * (ttft + gap * token + (options.hiccup if token >= tokens / 2 else 0))
            for token in range(tokens)
        ]
        if options.slots:
            heapq.heappush(self.slots_free_at, times[-1])
        return times

    async def generate(self, writer, tokens):
        def send(data):
            writer.write(b"%x\r\n%b\r\n" % (len(data), data))

        loop = asyncio.get_running_loop()
        self.running += 1
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        for due in self.token_times(loop.time(), tokens):
            await asyncio.sleep(due - loop.time())
            if not writer.is_closing():
                send(CHUNK)
        self.running -= 1
        last = {"choices": [{"delta": {}, "finish_reason": "length"}], "usage": {"completion_tokens": tokens}}
        send(b"data: %b\n\ndata: [DONE]\n\n" % json.dumps(last).encode())
        send(b"")

    async def serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                size = int(head.partition(b"content-length:")[2].partition(b"\r")[0] or 0)
                body = json.loads(await reader.readexactly(size) or "{}")
                if body.get("stream"):
                    await self.generate(writer, body["max_tokens"])
                else:
                    status = b"200 OK" if b"/models" in head else b"404 Not Found"
                    models = b'{"data": [{"id": "queue"}]}'
                    writer.write(b"HTTP/1.1 %b\r\nContent-Length: %d\r\n\r\n%b" % (status, len(models), models))


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ttft", type=float, default=0)
    parser.add_argument("--itl", type=float, default=0)
    parser.add_argument("--slots", type=int, default=0, help="requests that run at once; by default, all")
    parser.add_argument("--prefill", type=float, default=0, help="for each request, one request at a time")
    parser.add_argument("--itl-per-request", type=float, default=0, help="added to a gap for each running request")
    parser.add_argument("--tail-every", type=int, default=0, help="one in so many requests has --tail-ttft")
    parser.add_argument("--tail-ttft", type=float, default=0)
    parser.add_argument("--hiccup", type=float, default=0, help="added to one gap of each reply")
    parser.add_argument("--jitter", type=float, default=0, help="a request's times vary by up to this share")
    parser.add_argument("--seed", type=int, default=0)
    server = await asyncio.start_server(Engine(parser.parse_args()).serve, "127.0.0.1", 0, backlog=4096)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
