from pathlib import Path

import corkserve

ARGS = corkserve.use_arguments()


@corkserve.service
class Greeter:
    model = corkserve.models.BentoModel("greeting:latest")

    @corkserve.api
    def greet(self) -> str:
        return f"{Path(self.model.path_of('text')).read_text()}, {ARGS.whom}!"
