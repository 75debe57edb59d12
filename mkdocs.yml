site_name: jax_cudnn_ops
site_description: cuDNN for JAX
strict: true
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            inherited_members: [weights, load_weights]
            members_order: source
            merge_init_into_class: true
            filters: ["!^_", "^__call__$"]
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Getting started: index.md
  - when.md
  - Models:
      - layers.md
      - accelerate.md
      - porting.md
      - weights.md
  - Ops:
      - ops.md
      - convolution.md
      - quantized.md
      - pooling.md
      - norms.md
      - softmax.md
      - sampling.md
      - sequences.md
      - speech.md
      - scans.md
      - attention.md
  - Running the ops:
      - implementations.md
      - support.md
      - transformations.md
      - sharding.md
      - benchmarks.md
      - limits.md
  - Development:
      - internals.md
      - contributing.md
