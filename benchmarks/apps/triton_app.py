"""Writes a model repository in the current folder, then becomes the Triton server.

The server and its Python backend come from the PyTriton wheel. PyTriton's own Python API is left
out, since it adds a proxy between the backend and the model.
"""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

import models

PACKAGES = Path(sysconfig.get_path("purelib"))
TRITON = PACKAGES / "pytriton" / "tritonserver"


def model_config():
    string = "data_type: TYPE_STRING dims: [1]"
    takes = f"data_type: TYPE_FP32 dims: {list(models.IMAGE_SHAPE)}"
    gives = "data_type: TYPE_FP32 dims: [-1]"
    return f"""
        backend: "python"
        max_batch_size: {models.MAX_BATCH_SIZE}
        input {{ name: "rows" {takes if models.MODEL == "tensor" else string} }}
        output {{ name: "answers" {gives if models.MODEL in ("tensor", "text") else string} }}
        instance_group {{ count: 1 kind: KIND_CPU }}
        dynamic_batching {{
            max_queue_delay_microseconds: {models.SETTINGS.get("wait_ms", 0) * 1000}
            default_queue_policy {{
                default_timeout_microseconds: {models.SETTINGS.get("timeout_ms", 0) * 1000}
                max_queue_size: {models.SETTINGS.get("queue", 0)}
            }}
        }}
    """


if __name__ == "__main__":
    apps = Path(__file__).parent
    folder = Path("repository/model").absolute()
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(model_config())
    shutil.copy(apps / "triton_model.py", folder / "1" / "model.py")
    shutil.copy(apps / "models.py", folder / "1")
    # The wheel has a stub for each Python version, and the backend needs ours beside it.
    backend = Path("backends/python").absolute()
    backend.mkdir(parents=True)
    stubs = TRITON / "python_backend_stubs" / sysconfig.get_python_version()
    for file in [*stubs.iterdir(), *(TRITON / "backends" / "python").iterdir()]:
        (backend / file.name).symlink_to(file)
    # The backend embeds an interpreter, which has to find libpython and this environment.
    libraries = [sysconfig.get_config_var("LIBDIR"), str(PACKAGES / "nvidia_pytriton.libs")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(libraries)
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {
        "model-repository": folder.parent,
        "backend-directory": backend.parent,
        "http-address": "127.0.0.1",
        "http-port": models.PORT,
        "metrics-address": "127.0.0.1",
        "metrics-port": models.METRICS_PORT,
        "allow-grpc": "false",
        "allow-gpu-metrics": "false",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    server = TRITON / "bin" / "tritonserver"
    os.execv(server, [server, "--disable-auto-complete-config", *flags])
