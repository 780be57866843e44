"""One virtual environment for each server, installed on first use under `.peers/`.

corkserve gets one too, holding only its required dependencies, so that its start-up time and
memory are measured on the same footing as the others'.
"""

import compileall
import fcntl
import os
import re
import subprocess
import sys
import venv
from pathlib import Path

import corkserve

ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / "benchmarks" / ".peers"

# uvicorn uses these two when it finds them, and is much slower without.
_FAST_UVICORN = ["uvloop", "httptools"]
# The compatibility tests run whole services on BentoML.
_TEST_SERVICES = ["fastapi", "pandas", "pillow", "scikit-learn", "onnx", "onnxruntime"]
# What corkserve needs and BentoML does not.
_ONLY_OURS = ["msgspec", *_FAST_UVICORN]
_TORCH = "torch==2.13.0"

# The first requirement of each is the server itself.
REQUIREMENTS = {
    "corkserve": [f"--editable={ROOT}"],
    "corkserve-otlp": [f"--editable={ROOT}[otlp]"],
    "corkserve-triton": [f"--editable={ROOT}[triton,onnx,grpc]"],
    "corkserve-gradio": [f"--editable={ROOT}", "gradio>=6,<7"],
    "bentoml": ["bentoml==1.4.40", *_FAST_UVICORN, *_TEST_SERVICES],
    # BentoML saves models in these two, which it cannot with transformers 5, and we load them.
    "bentoml-libraries": [
        *("bentoml==1.4.40", "lightgbm", "catboost", "mlflow-skinny", "transformers<5"),
        *("tensorflow-cpu", *_ONLY_OURS),
    ],
    "bentoml-keras2": ["bentoml==1.4.40", "tensorflow-cpu==2.15.1", "pandas<3", *_ONLY_OURS],
    "mosec": ["mosec==0.9.8", "numpy", "msgspec"],
    "litserve": ["litserve==0.2.19", "numpy", *_FAST_UVICORN],
    "triton": ["nvidia-pytriton==0.7.0"],
    # Its workers do not start on a later uvloop, and pip finds no later OpenTelemetry that fits.
    "mlserver": [
        *("mlserver==1.7.1", "uvloop<0.22", "httptools"),
        "opentelemetry-exporter-otlp-proto-grpc==1.34.1",
        *(f"opentelemetry-instrumentation-{part}==0.55b1" for part in ("fastapi", "grpc")),
    ],
    # It does not start with later releases of the last three.
    "infinity": [
        *("infinity-emb[server,torch]==0.0.78", _TORCH),
        *("transformers<4.49", "click<8.2", "optimum<2"),
    ],
    # The rest of its extra `serving` is for GPUs.
    "transformers": [
        *("transformers>=5,<6", _TORCH, "accelerate", "fastapi", "openai", *_FAST_UVICORN),
        "uvicorn",
    ],
    "llama": [],
    # What the models need is large, so it is installed once and put last on every server's path.
    "models": [
        *(_TORCH, "transformers>=5,<6", "sentence-transformers>=6,<7"),
        *("xgboost-cpu>=3,<4", "pandas", "scikit-learn", "onnx", "onnxruntime", "pillow"),
        "gguf",
    ],
}
# Programs from conda-forge, which micromamba puts in the environment's folder `conda`.
_PROGRAMS = {"llama": "llama.cpp=9222=cpu*"}


def python_of(name: str) -> Path:
    """The interpreter of a server's environment, which is installed first if need be."""
    python = _install(name)
    if name.startswith("corkserve"):  # pip compiles what it installs, but not an editable package.
        compileall.compile_dir(ROOT / "corkserve", quiet=1)
    link = _site_packages(name) / "shared-models.pth"
    if name != "models" and not link.exists():
        _install("models")
        link.write_text(f"{_site_packages('models')}\n")
    return python


def version_of(name: str) -> str:
    """The installed version of a server's distribution."""
    if name == "corkserve":
        return corkserve.__version__
    if name in _PROGRAMS:
        return _PROGRAMS[name].split("=")[1]
    distribution = re.split(r"[\[=>]", REQUIREMENTS[name][0])[0]
    code = f"import importlib.metadata as m; print(m.version({distribution!r}))"
    return subprocess.check_output([_install(name), "-c", code], text=True).strip()


def _site_packages(name: str) -> Path:
    return HOME / name / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"


def _install(name: str) -> Path:
    python = HOME / name / "bin" / "python"
    stamp = HOME / name / "installed.txt"
    wanted = "\n".join(REQUIREMENTS[name]) + _PROGRAMS.get(name, "")
    if name.startswith("corkserve"):
        wanted += (ROOT / "pyproject.toml").read_text()
    HOME.mkdir(exist_ok=True)
    with open(HOME / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if stamp.exists() and stamp.read_text() == wanted:
            return python
        print(f"Installing {name} in {HOME / name}", file=sys.stderr, flush=True)
        if not (HOME / name / "bin" / "pip").exists():
            venv.create(HOME / name, with_pip=True, symlinks=True)
        # pip would count the shared environment's packages as this one's own.
        (_site_packages(name) / "shared-models.pth").unlink(missing_ok=True)
        command = [python, "-m", "pip", "install", "--quiet", *REQUIREMENTS[name]]
        if name in _PROGRAMS:
            place = ["--prefix", HOME / name / "conda", "--channel", "conda-forge"]
            command = ["micromamba", "create", "--yes", "--quiet", *place, _PROGRAMS[name]]
        subprocess.run(
            command,
            env={key: value for key, value in os.environ.items() if key != "PYTHONPATH"},
            check=True,
        )
        stamp.write_text(wanted)
    return python
