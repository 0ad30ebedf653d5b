"""sentence-transformers' `CrossEncoder.predict`, one call at a time, behind the plainest server.

The server lets it take the same load and the same checks as the others. It adds about a
millisecond to a call that takes hundreds.
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from sentence_transformers import CrossEncoder

model = CrossEncoder(os.environ["MODEL_DIR"], device="cpu", activation_fn=torch.nn.Sigmoid())
model_thread = ThreadPoolExecutor(1)


def rerank(query, texts):
    pairs = [(query, text) for text in texts]
    scores = model.predict(pairs, batch_size=int(os.environ["BATCH_SIZE"]))
    return [{"index": int(i), "score": float(scores[i])} for i in (-scores).argsort()]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = json.dumps(model_thread.submit(rerank, **body).result()).encode()
        self.send_response_only(200)
        self.send_header("Content-Length", len(reply))
        self.end_headers()
        self.wfile.write(reply)


ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
