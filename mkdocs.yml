site_name: corkserve
site_description: Model serving for Python, with batching that tunes itself
strict: true
use_directory_urls: false  # The built site then also opens from the disk.
theme:
  name: readthedocs
  highlightjs: false  # It would be loaded from another host.
extra_css: [site.css]
hooks: [docs/site_hooks.py]
exclude_docs: |
  site_hooks.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /repository/
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_if_no_docstring: true
            show_source: false
            inherited_members: true
            show_bases: false
            merge_init_into_class: true
            show_signature_annotations: true
            filters: ["!^_"]

nav:
  - index.md
  - Tutorial:
      - tutorial.md
  - Guides:
      - services.md
      - dataframes.md
      - composition.md
      - generation.md
      - tasks.md
      - lifecycle.md
      - commands.md
      - openai.md
      - huggingface.md
      - clients.md
      - types.md
      - models.md
      - runners.md
      - tuning.md
      - monitoring.md
      - prediction-records.md
      - bundles.md
      - operations.md
      - rollouts.md
      - troubleshooting.md
      - workers.md
      - hosts.md
      - ray.md
      - kubernetes.md
      - migrating-from-bentoml.md
      - migrating-from-triton.md
      - ensembles.md
      - decoupled-models.md
      - stateful-models.md
      - response-cache.md
      - model-control.md
      - migrating-from-inferless.md
  - Reference:
      - api.md
      - cli.md
      - configuration.md
      - http.md
      - open-inference-protocol.md
      - grpc.md
      - limits.md
      - glossary.md
      - testing.md
  - Internals:
      - architecture.md
      - batching.md
      - performance.md
      - scaling.md
