format_version: 1
name: greeter
version: first
creation_time: '2026-12-31T22:25:15.686340Z'
digest: 93955e66c9a72d4c3e8b575e6cdee2032ccf99a3cf35ac291eed4ace04084dc4
corkserve_version: 0.1.0+h318dc21fdd55
service: service
is_src_layout: false
port: 3000
description: ''
labels:
  team: search
envs:
- name: LEVEL
  value: high
  stage: all
args:
  whom: world
models:
  saved:
  - greeting:1
  latest:
    greeting: '1'
  aliases: {}
  hub: []
  unpinned: []
image:
  base_image: docker.io/library/python:3.11-slim
  python_version: '3.11'
  platform: linux/amd64
  is_locked: false
  commands: []
  post_commands: []
  early_files: []
  variables: {}
