"""Hold a chat with a local server, in one session."""

import argparse
import json
from urllib.request import Request, urlopen


def call(port, session, body):
    headers = {"Content-Type": "application/json", "X-Amzn-SageMaker-Session-Id": session}
    url = f"http://127.0.0.1:{port}/invocations"
    with urlopen(Request(url, json.dumps(body).encode(), headers)) as reply:
        return reply.headers, json.load(reply)


def chat(port, messages):
    headers, _ = call(port, "NEW_SESSION", {"requestType": "NEW_SESSION"})
    session = headers["X-Amzn-SageMaker-New-Session-Id"].partition(";")[0]
    for text in messages:
        _, turn = call(port, session, {"text": text})
        print(f"> {text}\n{turn['text']}\n({turn['read']} tokens read, {turn['cached']} cached)")
    call(port, session, {"requestType": "CLOSE"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("messages", nargs="+")
    chat(**vars(parser.parse_args()))
