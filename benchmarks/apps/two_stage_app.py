"""Two services, two workers each, whose answers say exactly which rows they were made from."""

import time

import corkserve

_HANG_S = 2  # So that a stopped worker is replaced several times in one run.


@corkserve.service(workers=2, batch_timeout_s=_HANG_S)
class Back:
    @corkserve.api(batchable=True, max_batch_size=64)
    def reverse(self, rows: list[str]) -> list[str]:
        time.sleep(0.002)  # Simulated, so that a kill often finds a batch under way.
        return [row[::-1] for row in rows]


# Its calls last as long as Back's outages, which must not count as its own hangs.
@corkserve.service(
    workers=2,
    batch_timeout_s=5 * _HANG_S,
    traffic={"timeout": 20},
    logging={"access": {"enabled": False}},
)
class Front:
    back = corkserve.depends(Back)

    @corkserve.api(batchable=True, max_batch_size=64)
    def predict(self, rows: list[str]) -> list[str]:
        return self.back.reverse([row.upper() for row in rows])
