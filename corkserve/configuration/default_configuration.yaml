# corkserve's defaults. The server reads this very file, so it is always right.
#
# To change a setting, write only that key in a file of your own and name it:
#
#     BENTOML_CONFIG=./configuration.yaml corkserve serve service:Embedder
#
# `corkserve config service:Embedder` prints each effective value and where it came from.
# A value may be ${VARIABLE} or ${VARIABLE:-fallback}. `null` means "not set".

# The processes that speak HTTP. They never load a model.
api_server:
  workers: 1                      # processes
  id: corkserve                   # the server's name in the Open Inference Protocol
  backlog: 2048                   # connections that may wait to be accepted
  grpc_port: null                 # also serve gRPC, on this port of http.host
  auth_token: null                # if set, all but the probes need "Authorization: Bearer <it>"
  admin_token: null               # lets its bearer change a running server; null: nobody can
  # Tokens that each name a tenant: `name: KEY`, or `name: {key: KEY, weight: 2}`.
  api_keys: null
  api_keys_file: null             # a file of the same, which may change while the server runs

  # Limits on one request. Each is far above real use, and the 4xx past it names it.
  max_request_size: 256MiB        # of the body, also after decompression
  max_request_rows: 100000        # for a batchable method
  max_header_size: 64KiB
  max_json_nesting: 200
  max_multipart_parts: 1000
  max_image_pixels: 80000000      # of all its images together
  timeout_receive: 60             # seconds that a client has to send a whole request
  timeout_send: 60                # seconds that a client may leave a reply unread

  # Limits on all the requests of one API server process. Past them, new ones get 503.
  max_queued_size: 2GiB           # the bodies that are being received, queued or served
  max_connections: null           # null: as many as the limit on open files allows

  # What one process keeps of the answers of Triton models that have response_cache. null: nothing.
  response_cache_size: 64MiB

  # Seconds that an idle connection stays open. A load balancer must be the one to close it, or it
  # will sometimes send a request into a closing socket; most do so after 60 s.
  timeout_keep_alive: 75
  timeout_graceful_shutdown: 30   # seconds that accepted requests get to finish after SIGTERM
  shutdown_delay_s: 0             # seconds before that, for which new requests are still served

  traffic:
    timeout: 60                   # seconds until a request gets 504; also each service's default
    max_concurrency: null         # requests in progress at once; any more get 429
    concurrency: null             # a hint for autoscalers, never enforced

  http:
    host: 0.0.0.0
    port: 3000
    response:
      trace_id: false             # add X-BentoML-Trace-ID to replies
    cors:
      enabled: false              # needs the origins or their regex
      access_control_allow_origins: null
      access_control_allow_origin_regex: null
      access_control_allow_credentials: null
      access_control_allow_methods: null
      access_control_allow_headers: null
      access_control_expose_headers: null
      access_control_max_age: null

  ssl:
    enabled: null                 # null: on when there is a certfile
    certfile: null
    keyfile: null
    keyfile_password: null
    ca_certs: null
    version: 17                   # ssl.PROTOCOL_TLS_SERVER: TLS 1.2 and later
    cert_reqs: 0                  # client certificates: 0 not asked for, 1 optional, 2 required
    ciphers: ECDHE+AESGCM:ECDHE+CHACHA20   # for TLS 1.2; every TLS 1.3 suite is on

  metrics:
    enabled: true
    port: null                    # also serve /metrics, and nothing else, on this port
    namespace: null               # null: bentoml_service, or bentoml_api_server for a legacy Service
    duration:                     # bounds of the request duration histogram, in seconds:
      buckets: null               # either a list,
      min: null                   # or min, min * factor, ... up to max
      max: null
      factor: null
    otlp: null                    # also push them by OTLP; null: as the OTEL_* variables say

  # OpenTelemetry, for every process. Where a key is null, the OTEL_* variables decide.
  tracing:
    exporter_type: null           # otlp turns tracing on
    sample_rate: null             # the share of requests that start a trace; by default all
    excluded_urls: null           # patterns of routes that are never traced
    timeout: null                 # seconds for one export
    max_tag_value_length: null
    otlp:
      protocol: null              # http (the default) or grpc
      endpoint: null
      compression: null           # gzip, deflate or none
      http:
        certificate_file: null
        headers: null
      grpc:
        headers: null
        insecure: null

  logging:
    format: text                  # or json: one object a line, with trace ids
    access:
      enabled: true
      request_content_length: true
      request_content_type: true
      response_content_length: true
      response_content_type: true
      skip_paths: [/metrics, /healthz, /livez, /readyz, /corkserve/status.json]

  runner_probe:
    enabled: true                 # /readyz also asks the runners
    timeout: 1                    # seconds

  # For methods that are marked @task.
  tasks:
    url: null                     # postgresql://... or sqlite:///...; null: in the home folder
    max_pending: 100000           # of one method; any more get 503
    concurrency: null             # of one method in one process; null: as keeps the workers busy
    keep_s: 86400                 # seconds for which a task is kept after it has ended
    lease_s: 15                   # seconds after which the tasks of a dead server run again

# The processes that run models: those of every @service and of every legacy Runner.
runners:
  workers: null                   # processes, or cpu_count; null: 1, or by resources for a Runner
  # On Ray or Kubernetes, the count of workers follows the load between these two.
  min_workers: null               # null: as many as `workers`
  max_workers: null
  scale_down_delay_s: 60          # seconds for which a worker must be spare before it is removed
  threads: 1                      # sync calls at once in one worker, or auto
  workers_per_resource: 1         # for a Runner: workers for each GPU or CPU
  # Seconds after which one call to the model counts as hung, and its worker is replaced. Unless
  # it is set, a longer traffic.timeout raises it.
  batch_timeout_s: 900
  heartbeat_timeout_s: 10         # seconds of silence after which a link between hosts is given up
  resources:                      # for all the `workers` together
    cpu: null                     # cores, such as 2 or 500m; null: whatever the machine allows
    memory: null                  # such as 2Gi; asked of Ray or Kubernetes, and not enforced here
    gpu: null                     # how many devices, or a list of them; also nvidia.com/gpu

  traffic:
    timeout: 900                  # seconds, for a Runner; a service starts from api_server's
    max_concurrency: null
    concurrency: null

  metrics:
    enabled: true
    namespace: null               # null: bentoml_service, or bentoml_runner for a Runner

  # For the records of corkserve.monitor. This section may also stand at the top of a file.
  monitoring:
    enabled: true
    type: default                 # files; or otlp, or your own module.Class
    options:                      # keywords of that class
      log_path: monitoring        # the files' folder, relative to the target's
      log_config_file: null       # a YAML file for logging.config.dictConfig, to write them instead

  # For a service that runs a command.
  http:
    proxy_port: 8000              # where it listens; 0: a free port and a command for each worker
  endpoints:
    livez: /health                # it has started once this answers
    readyz: null                  # what /readyz asks; null: the same

  # For methods that are declared batchable.
  batching:
    enabled: true                 # false here also beats code
    max_batch_size: 100           # rows, not requests; never exceeded, padding included
    # The target from arrival to reply. It is not a wait: batches leave as soon as waiting no
    # longer pays, and a request that is predicted to miss the target gets 503 at once.
    max_latency_ms: 60000
    # Batches that one worker runs at once, or auto. Above 1, the method must be safe to overlap.
    max_concurrent_batches: 1
    # For generators that are not batchable: how many run at once in one worker, while the others
    # queue. max_latency_ms is then the target for the first item.
    max_sequences: null
    split_requests: true          # a request's rows may be spread over several batches
    max_queue_size: null          # a bound on waiting requests; null: as many as can be on time
    max_batch_cost: null          # a bound on rows x longest row
    buckets: null                 # the only batch sizes that the model may see, such as [1, 4, 8]
    isolate_failures: true        # bisect a batch that raises, so that one bad input fails alone
    # Run a call once more if its worker dies under it. Also for methods that are not batchable.
    retry_on_crash: null          # null: if it is batchable and isolate_failures is on
    strategy: adaptive            # or target_latency, fixed_window, or your own module:Class
    strategy_options: {}

# Settings for one service, runner or method go under its name, and beat what its code says:
#
# services:
#   Embedder:
#     workers: 2
#     batching:
#       max_batch_size: 64
#     methods:
#       embed:
#         batching:
#           max_latency_ms: 200
