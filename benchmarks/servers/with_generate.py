"""transformers' `generate` in float32, one call at a time, behind the plainest server.

The server lets it take the same requests and checks as the others. It adds about a millisecond to
a call that takes seconds, and it never streams.
"""

import json
import os
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(os.environ["MODEL_DIR"])
model = AutoModelForCausalLM.from_pretrained(os.environ["MODEL_DIR"], dtype=torch.float32)


@torch.inference_mode()
def generate(text, parameters):
    inputs = tokenizer(text, return_tensors="pt")
    [tokens] = model.generate(**inputs, **parameters)
    return tokenizer.decode(tokens[inputs.input_ids.shape[1] :])


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = generate(body["inputs"], body["parameters"])
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps({"generated_text": body["inputs"] + text}).encode())


HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
