"""mosec, as one stage: on two cores a pipeline of stages would only add hops."""

import os

from mosec import Server, Worker

BATCH_SIZE = int(os.environ["BATCH_SIZE"])


class Inference(Worker):
    def __init__(self):
        super().__init__()
        import task  # Not above, so that only the workers import torch.

        self.task, self.encode = task.load(), task.encode

    def deserialize(self, data):
        return self.task.from_bytes(data)

    def forward(self, data):
        return self.task.predict_batch(data) if BATCH_SIZE > 1 else self.task.predict(data)

    def serialize(self, data):
        return self.encode(data)


if __name__ == "__main__":
    server = Server()
    server.append_worker(
        Inference,
        num=int(os.environ["WORKERS"]),
        max_batch_size=BATCH_SIZE,
        max_wait_time=int(os.environ["BATCH_DELAY_MS"]),
        route="/invocations",
    )
    server.run()
