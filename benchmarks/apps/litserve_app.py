"""LitServe. It parses every body as JSON or a form, so a tensor comes as base64."""

import base64

import litserve
import models

if models.MODEL == "tensor":
    import numpy as np


class Model(litserve.LitAPI):
    def setup(self, device):
        self.model = models.load()

    def decode_request(self, request):
        if models.MODEL == "tensor":
            pixels = np.frombuffer(base64.b64decode(request["row"]), np.float32)
            return pixels.reshape(models.IMAGE_SHAPE)
        return request["row"]

    def batch(self, inputs):
        return np.stack(inputs) if models.MODEL == "tensor" else inputs

    def predict(self, x):
        # LitServe passes a bare row when the batch size is 1.
        return self.model(x) if models.MAX_BATCH_SIZE > 1 else self.model(self.batch([x]))[0]

    def encode_response(self, output):
        return [output if isinstance(output, str) else output.tolist()]


if __name__ == "__main__":
    wait_s = models.SETTINGS.get("wait_ms", 0) / 1000
    server = litserve.LitServer(
        Model(max_batch_size=models.MAX_BATCH_SIZE, batch_timeout=wait_s),
        accelerator="cpu",
        devices=1,
        timeout=models.SETTINGS.get("timeout_ms", 60_000) / 1000,
        fast_queue=models.SETTINGS.get("fast_queue", False),
    )
    server.run(
        host="127.0.0.1",
        port=models.PORT,
        log_level="warning",
        access_log=False,
        generate_client_file=False,
    )
