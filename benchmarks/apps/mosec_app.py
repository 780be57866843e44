"""Mosec, with raw bytes in both directions: its fastest encoding."""

import models
from mosec import Server, Worker

if models.MODEL == "tensor":
    import numpy as np


class Model(Worker):
    def __init__(self):
        super().__init__()
        self.model = models.load()

    def deserialize(self, data):
        if models.MODEL == "tensor":
            return np.frombuffer(data, np.float32).reshape(models.IMAGE_SHAPE)
        return data.decode()

    def forward(self, data):
        # Mosec passes a bare row when the batch size is 1.
        rows = data if models.MAX_BATCH_SIZE > 1 else [data]
        answers = self.model(np.stack(rows) if models.MODEL == "tensor" else rows)
        return answers if models.MAX_BATCH_SIZE > 1 else answers[0]

    def serialize(self, data):
        return data.encode() if isinstance(data, str) else data.tobytes()


if __name__ == "__main__":
    server = Server()
    server.append_worker(Model, num=1, max_batch_size=models.MAX_BATCH_SIZE)
    server.run()
