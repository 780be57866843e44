"""The simulated accelerator, as a task."""

import models

import corkserve


@corkserve.service(tasks=models.SETTINGS["tasks"], logging={"access": {"enabled": False}})
class Model:
    @corkserve.task(batchable=True, max_batch_size=32, max_latency_ms=models.SETTINGS["target_ms"])
    def predict(self, rows: list[str]) -> list[str]:
        return models.accel(rows)
