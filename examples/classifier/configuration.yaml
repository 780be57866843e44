# BENTOML_CONFIG=./configuration.yaml corkserve serve service:Classifier
api_server:
  logging:
    access:
      enabled: false

services:
  Classifier:
    resources:
      cpu: 1               # one torch thread, which leaves the other cores to the API server
    batching:
      max_batch_size: 64   # rows
      max_latency_ms: 500  # a target, not a wait
