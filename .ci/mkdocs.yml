site_name: jrbm
docs_dir: ../docs
site_dir: ../site
theme: readthedocs
nav:
  - Guide: index.md
  - Layers: layers.md
  - Tables: tables.md
  - Exact questions: questions.md
  - Recipes: recipes.md
  - Sparse models: sparse.md
  - Ising models: ising.md
  - Training: training.md
  - Large models: estimates.md
  - Devices and hosts: devices.md
  - Command line: command-line.md
  - API reference: api.md
  - Design: design.md
  - Method and accuracy: method.md
  - Benchmarks: benchmarks.md
  - File formats: file-format.md
  - Limits: limits.md
  - Contributing: contributing.md
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
