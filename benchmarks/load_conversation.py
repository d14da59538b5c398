"""Measures the memory that `abreast load` takes for one long conversation from a file.

    load_conversation.py [TURNS ...]

The server answers in this process. The figure is the client's peak resident memory, after its first few requests.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SECONDS = 1


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.answer({"data": [{"id": "mock"}]})

    def do_POST(self):
        tokens = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["max_tokens"]
        self.answer({"choices": [{"text": "a", "finish_reason": "length"}], "usage": {"completion_tokens": tokens}})

    def answer(self, document):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())


def peak_megabytes(url, turns):
    messages = [{"from": speaker, "value": "Yes."} for _ in range(turns) for speaker in ("human", "gpt")]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "chat.json").write_text(json.dumps([{"conversations": messages}]))
        arguments = ["load", url, "--prompts", "chat.json", "--no-stream", "--duration", str(SECONDS)]
        client = subprocess.Popen([sys.executable, "-m", "abreast", *arguments], cwd=folder, stdout=subprocess.DEVNULL)
        _, status, resources = os.wait4(client.pid, 0)
        client.returncode = os.waitstatus_to_exitcode(status)
    if client.returncode:
        sys.exit(f"abreast exited with status {client.returncode}.")
    return resources.ru_maxrss / 1e3


def main(turn_counts):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for turns in turn_counts:
            print(f"{turns:,} turns: {peak_megabytes(f'127.0.0.1:{server.server_port}', turns):,.0f} MB")
        server.shutdown()


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]] or [10, 10_000, 100_000])
