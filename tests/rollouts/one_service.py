import os

import corkserve
from tests.support.gate import hold


@corkserve.service
class Scorer:
    stored = corkserve.models.BentoModel("m")

    def __init__(self):
        self.version = self.stored.tag.version
        self.fault = self.stored.info.metadata.get("fault")
        if self.fault == "load":
            raise RuntimeError("the weights are cut short")
        if self.fault == "slow load":
            hold("loading")

    @corkserve.api(retry_on_crash=True)
    async def ask(self, fault: str = "") -> str:
        """Has that fault if its version has faults."""
        if fault == "invalid" and self.fault:
            raise corkserve.exceptions.InvalidArgument("no")
        if (fault == "raise" and self.fault) or fault == "raise in all":
            raise RuntimeError("no")
        if fault == "unsendable" and self.fault:
            return range(1)
        return self.version

    @corkserve.api
    async def charge(self) -> str:
        return await self.ask("raise")

    @corkserve.api(retry_on_crash=True)
    def slow(self) -> str:
        if self.fault:
            hold("running")
        return self.version

    @corkserve.api
    def ship(self) -> str:
        return self.slow()

    @corkserve.api
    def stream(self, count: int, is_held: bool = False):
        for number in range(count):
            yield f"{self.version} "
            if is_held and number == 0:
                hold("streaming")

    @corkserve.api
    async def pid(self) -> int:
        return os.getpid()
