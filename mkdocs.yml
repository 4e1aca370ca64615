site_name: Hushgrad
site_dir: build/manual
# Pages link to `name.html`, so that the built manual can be read from disk.
use_directory_urls: false
exclude_docs: |
  hooks.py
  __pycache__/

theme:
  name: readthedocs
  # highlight.js would come from a CDN. Pygments colours the code at build time instead.
  highlightjs: false
  navigation_depth: 2
extra_css: [style.css]

hooks: [docs/hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight: {noclasses: true, pygments_style: friendly}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - tour.md
  - Train:
      - tables.md
      - files.md
      - images.md
      - pretrained.md
      - language-models.md
      - predict.md
      - explain.md
      - training.md
      - models.md
      - clipping.md
      - correlated-noise.md
      - tasks.md
      - checkpoints.md
      - gpus.md
      - distributed.md
      - frameworks.md
  - Spend the budget:
      - planning.md
      - budgets.md
      - tuning.md
      - evaluation.md
      - approval.md
  - Explain a run:
      - study.md
      - instances.md
      - audit.md
  - Federate:
      - federated.md
      - robustness.md
      - deployment.md
      - manifest.md
  - Concepts:
      - choosing.md
      - threat-model.md
      - accounting.md
      - secure-aggregation.md
      - engine.md
      - glossary.md
  - Look up:
      - performance.md
      - formats.md
      - command-line.md
      - reference/training.md
      - reference/tasks.md
      - reference/federation.md
      - reference/accounting.md
      - reference/analyses.md
  - contributing.md
