from fastapi import FastAPI

import corkserve

app = FastAPI()


@corkserve.service(workers=2)
class Model:
    stored = corkserve.models.BentoModel("m:latest")  # It is first read in a request.

    @corkserve.task(batchable=True, max_batch_size=4)
    def run(self, rows: list[int]) -> list[tuple[int, str]]:
        return [(row, self.stored.tag.version) for row in rows]


@corkserve.service
class Other:
    stored = corkserve.models.BentoModel("other")

    @corkserve.api
    def version(self) -> str:
        return self.stored.tag.version


@corkserve.service
@corkserve.asgi_app(app, path="/app")
class Front:
    model = corkserve.depends(Model)
    other = corkserve.depends(Other)

    @corkserve.api(retry_on_crash=True)
    async def twice(self, rows: list[int]) -> list[tuple[int, str]]:
        """Each call is split among the model's workers, if it has enough rows."""
        return [*await self.model.to_async.run(rows), *await self.model.to_async.run(rows)]

    @corkserve.api
    async def both(self) -> list[str]:
        return [(await self.model.to_async.run([0]))[0][1], await self.other.to_async.version()]

    @corkserve.api
    def by_task(self) -> str:
        return self.model.run.submit([0]).wait(timeout=60)[0][1]

    @app.get("/versions")
    async def mounted(self):
        return await self.both()
