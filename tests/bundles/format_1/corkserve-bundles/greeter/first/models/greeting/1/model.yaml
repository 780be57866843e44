format_version: 1
corkserve_version: 0.1.0
name: greeting
version: '1'
module: ''
labels: {}
options: {}
metadata: {}
context:
  framework_name: ''
  framework_versions: {}
  python_version: 3.11.7
signatures: {}
creation_time: '2026-12-31T22:25:14.763555+00:00'
