"""A kept-alive connection for the loads that wrk cannot make. It costs the servers little CPU."""

import socket

import httptools

from benchmarks.plan import Failed


class Connection(socket.socket):
    def __init__(self, port):
        super().__init__()
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connect(("127.0.0.1", port))
        self._parser = httptools.HttpResponseParser(self)

    def read(self):
        """Whether the answer is whole."""
        if not (data := self.recv(65536)):
            raise Failed("The server closed a connection.")
        self._status = None
        self._parser.feed_data(data)
        if self._status not in (None, 200):
            raise Failed(f"A request got {self._status}: {data[-500:]}")
        return self._status == 200

    def on_message_complete(self):
        self._status = self._parser.get_status_code()
