# corkserve and its examples. From the repository's root:
#
#     docker build -f examples/Dockerfile -t corkserve-examples .
#     docker run -p 3000:3000 corkserve-examples
#
# It has what the pipeline, runnable, onnx and triton examples need. For the others, add:
#
#     --build-arg PACKAGES="torch transformers"
FROM python:3.12-slim

# First, so that a change to the source does not download them again.
ARG PACKAGES=""
RUN if [ -n "$PACKAGES" ]; then pip install --no-cache-dir $PACKAGES; fi

COPY pyproject.toml README.md LICENSE /opt/corkserve/
COPY corkserve /opt/corkserve/corkserve
RUN pip install --no-cache-dir "/opt/corkserve[triton,onnx]" scikit-learn

# `corkserve kubernetes` takes WORKDIR for the folder that it was run in: here, the root.
WORKDIR /srv
COPY examples examples
RUN python examples/triton/make_onnx.py

# A number, so that Kubernetes can check runAsNonRoot. Models are downloaded into its home.
RUN useradd --uid 10001 --create-home corkserve
USER 10001
# The model store is in that home too, and a pod that has no copy of it finds no model.
RUN python examples/onnx/save.py

EXPOSE 3000
CMD ["corkserve", "serve", "examples/pipeline"]
