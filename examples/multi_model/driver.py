"""Play SageMaker's part in front of a multi-model endpoint: load on 404, and evict on 507."""

import argparse
import contextlib
import http.client
import json
from pathlib import Path
from urllib.parse import quote


class Driver:
    def __init__(self, store, port):
        self.store = store.resolve()
        self.port = port
        self.used = []  # The models that we have called, least recent first.

    def invoke(self, name, body):
        path = f"/models/{quote(name, safe='')}/invoke"
        status, reply = self.send("POST", path, body)
        if status == 404:
            self.load(name)
            status, reply = self.send("POST", path, body)
        if status != 200:
            raise SystemExit(f"{name} answered {status}: {reply}")
        self.used = [other for other in self.used if other != name] + [name]
        return reply

    def load(self, name):
        body = json.dumps({"model_name": name, "url": str(self.store / name / "model")})
        status, reply = self.send("POST", "/models", body)
        while status == 507 and self.used:
            self.evict(self.used.pop(0))
            status, reply = self.send("POST", "/models", body)
        if status != 200:
            raise SystemExit(f"Loading {name} answered {status}: {reply}")
        print(f"loaded {name}")

    def evict(self, name):
        self.send("DELETE", f"/models/{quote(name, safe='')}")
        print(f"evicted {name}")

    def send(self, method, path, body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read().decode()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path, help="the folder that holds NAME/model/")
    parser.add_argument("request", type=Path, help="a JSON file to send")
    parser.add_argument("names", nargs="+", metavar="NAME", help="the models to call, in turn")
    parser.add_argument("--port", type=int, default=8080)
    args = parser.parse_args()

    driver = Driver(args.store, args.port)
    for name in args.names:
        print(f"{name}: {driver.invoke(name, args.request.read_bytes())}")


if __name__ == "__main__":
    main()
