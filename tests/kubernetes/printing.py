"""Runs `corkserve kubernetes`, and reads what it prints as Kubernetes would."""

import os
import re
import subprocess
import sys
import textwrap

import yaml

from tests.support.serving import serve

IMAGE = "registry.example/app:1"

# Names that are no DNS labels, that collide once cleaned, or that a kubelet would expand.
AWKWARD = """
    import corkserve

    def part(name, **settings):
        @corkserve.service(name=name, **settings)
        class Part:
            @corkserve.api(batchable=True)
            def echo(self, rows: list[int]) -> list[int]:
                return rows
        return corkserve.depends(Part)

    @corkserve.service(name="Y", envs=[{"name": "REGION"}], http={"port": 80})
    class Top:
        a = part("text_model", workers=2, min_workers=3, max_workers=9, scale_down_delay_s=9000,
                 resources={"cpu": "1500m", "memory": "2Gi", "gpu": [2, 5]})
        b = part("TextModel", resources={"gpu": 0.5, "memory": "300M"}, envs=[{"name": "HF_TOKEN"}])
        c = part("x" * 80 + "1", workers="cpu_count", resources={"cpu": 3})
        d = part("x" * 80 + "2", envs=[{"name": "HAS_DEFAULT", "value": "1"}])
        e = part("模型")

        @corkserve.api
        async def ask(self) -> int:
            return 1
"""


class Printed:
    def __init__(self, done):
        assert done.returncode == 0, done.stderr
        self.text, self.stderr = done.stdout, done.stderr
        self.objects = list(yaml.safe_load_all(self.text))

    def all(self, kind):
        return {each["metadata"]["name"]: each for each in self.objects if each["kind"] == kind}

    def spec(self, kind, name):
        return self.all(kind)[name]["spec"]

    def pod(self, name):
        return self.spec("Deployment", name)["template"]["spec"]

    def container(self, name):
        (container,) = self.pod(name)["containers"]
        return container

    def name_of(self, runner):
        """The name of a runner's objects."""
        (name,) = (
            name
            for name in self.all("Deployment")
            if f"--runner-name={runner}" in self.container(name)["args"]
        )
        return name

    @property
    def secret_commands(self):
        """The shell commands that the user is told to run."""
        return re.findall(r"^  kubectl (?:.*\\\n)*.*", self.stderr, re.MULTILINE)


def run(folder, *arguments, env=None):
    return subprocess.run(
        [sys.executable, "-m", "corkserve", "kubernetes", "--image", IMAGE, *map(str, arguments)],
        cwd=folder,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
    )


def printed(folder, *arguments, env=None):
    return Printed(run(folder, *arguments, env=env))


def printed_source(source, folder, *arguments, env=None):
    (folder / "service.py").write_text(textwrap.dedent(source), "utf-8")
    return printed(folder, *arguments, env=env)


def expanded(text, variables):
    """A kubelet fills in `$(NAME)` if it is defined, and reads `$$` as `$`."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)",
        lambda found: "$" if found[1] is None else variables.get(found[1], found[0]),
        text,
    )


def environment(container, secrets):
    variables = {}
    for each in container["env"]:
        if "value" in each:
            variables[each["name"]] = expanded(each["value"], variables)
        else:
            reference = each["valueFrom"]["secretKeyRef"]
            variables[each["name"]] = secrets[reference["name"]][reference["key"]]
    return variables


def start(container, secrets, folder, *flags, env=None, **options):
    """Runs a container's command with its variables, in `folder` as the image's WORKDIR."""
    variables = environment(container, secrets)
    assert container["command"] == ["corkserve"]
    verb, target, *own = (expanded(argument, variables) for argument in container["args"])
    return serve(target, folder, *own, *flags, verb=verb, env=variables | (env or {}), **options)
