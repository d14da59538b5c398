"""A server on loopback that follows a test's script, and helpers for its replies."""

import json
import socket
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = b"data: [DONE]\n\n"


def event(document):
    return f"data: {json.dumps(document, ensure_ascii=False)}\n\n".encode()


def delta(finish=None, **fields):
    return event({"choices": [{"delta": fields, "finish_reason": finish}]})


def usage(tokens, **more):
    return event({"choices": [], "usage": {"completion_tokens": tokens, **more}})


def full_reply(body, pause=0.0):
    """Return the steps of a reply with all the tokens that were asked for."""
    tokens = body["max_tokens"]
    return [pause, *[delta(content=" a")] * tokens, delta("length"), usage(tokens), DONE]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def setup(self):
        super().setup()
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def answer(self, status, document):
        data = document if isinstance(document, bytes) else json.dumps(document).encode()
        self.wfile.write(b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (status, len(data), data))

    def do_GET(self):
        is_ready = time.monotonic() > self.server.ready_at
        self.answer(200 if is_ready else 503, {"data": [{"id": "mock", "root": self.server.root}]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append({"at": time.monotonic(), "path": self.path, "headers": dict(self.headers)} | body)
            server.active += 1
            body |= {"number": len(server.requests), "active": server.active, "headers": self.headers}
        try:
            self.play(server.script(body))
        except OSError:
            self.close_connection = True

    def end_request(self):
        """Call this before the last bytes, because the client may send its next request right after them."""
        with self.server.lock:
            self.server.active -= 1

    def play(self, steps):
        if isinstance(steps, tuple):
            self.end_request()
            return self.answer(*steps)
        started = False
        for step in steps:
            if step == "cut" or self.server.is_closed:
                self.close_connection = True
                return None
            if isinstance(step, bytes) and step.startswith(b"raw "):
                self.wfile.write(step[4:])
            elif isinstance(step, bytes):
                head = b"" if started else b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
                started = self.wfile.write(b"%b%x\r\n%b\r\n" % (head, len(step), step))
            else:
                time.sleep(step)
        self.end_request()
        self.close_connection = self.server.closes_connections
        return self.wfile.write(b"0\r\n\r\n")


class MockServer(ThreadingHTTPServer):
    """Answers each request with what `script` returns for its body.

    That is a (status, document), or a list of steps: bytes to stream, seconds to wait, or "cut" to hang up.
    """

    request_queue_size = 512

    def __init__(self, script=full_reply, closes_connections=False, root=None, tls=None, startup_seconds=0.0):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script = script
        self.closes_connections = closes_connections
        self.root = root
        self.requests = []
        self.active = 0
        self.lock = threading.Lock()
        self.is_closed = False
        self.ready_at = time.monotonic() + startup_seconds
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, *_):
        pass

    def close(self):
        self.is_closed = True
        self.shutdown()
        self.socket.close()

    @property
    def prompts(self):
        return [body.get("prompt") or body["messages"][-1]["content"] for body in self.requests]


def reference_counts(url):
    """Return what the reference server in C has counted."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/truth") as response:
        return json.load(response)


def make_tokenizer(path, style):
    """Save and return a real BPE tokenizer, trained on the standard library's own prose."""
    import pydoc_data.topics

    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    styles = {"bytes": pre_tokenizers.ByteLevel(add_prefix_space=False), "pieces": pre_tokenizers.Metaspace()}
    tokenizer.pre_tokenizer = styles[style]
    tokenizer.train_from_iterator(
        pydoc_data.topics.topics.values(), trainers.BpeTrainer(vocab_size=3000, show_progress=False)
    )
    tokenizer.enable_truncation(16)  # as many published files have it
    tokenizer.enable_padding(length=24)
    tokenizer.save(str(path))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
