format_version: 1
corkserve_version: 0.1.0
name: words
version: first
module: corkserve.picklable_model
labels:
  stage: test
options: {}
metadata:
  score: 0.5
context:
  framework_name: picklable_model
  framework_versions:
    cloudpickle: 3.1.3
  python_version: 3.11.7
signatures:
  get:
    batchable: false
    batch_dim:
    - 0
    - 0
  pop:
    batchable: true
    batch_dim:
    - 0
    - 1
creation_time: '2026-12-25T03:49:55.544491+00:00'
