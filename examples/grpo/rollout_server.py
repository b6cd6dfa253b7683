"""A rollout process for another host. It follows the run through that host's sidecar.

python examples/grpo/rollout_server.py --listen HOST:PORT

Whoever reaches the port can sample and read the weights, so keep it private.
"""

import argparse
import contextlib
import io
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch

from rollout import Engine


def handler_for(engine: Engine) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            answer = io.BytesIO()
            if self.path == "/sample":
                group = engine.sample(**request)
                # A plain int, since the trainer unpickles nothing but tensors and numbers.
                version = group.version and int(group.version)
                torch.save(tuple(group._replace(version=version)), answer)
            elif self.path == "/weights":
                torch.save(engine.weights(**request), answer)
            else:
                self.send_error(404)
                return
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answer.getbuffer())

    return Handler


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--listen", default="127.0.0.1:7400", metavar="HOST:PORT")
    parser.add_argument("--name", default=f"rollout-{socket.gethostname()}", help="in the status")
    arguments = parser.parse_args()
    host, _, port = arguments.listen.rpartition(":")

    engine = Engine(arguments.model, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    # It listens before it subscribes, since the trainer takes a subscriber as ready to sample.
    server = HTTPServer((host, int(port)), handler_for(engine))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    engine.follow(None, arguments.name)
    with contextlib.suppress(KeyboardInterrupt):
        engine.wait()
    engine.stop()


if __name__ == "__main__":
    main()
