# `make docs` builds this into build/site. docs/site/pages.py gathers the pages, by their paths in the repository.
site_name: samesum
site_description: LLM inference and training with reproducible bits
docs_dir: docs/site
site_dir: build/site
exclude_docs: "/*.py\n__pycache__/"
use_directory_urls: false # so that the site also works from the disk
strict: true
hooks: [docs/site/pages.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /papers/results/

theme:
  name: material
  font: false # or a reader's browser would fetch one
  features: [content.code.copy, navigation.footer]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # read the source, and import neither torch nor JAX
            extensions: [docs/site/docstrings.py]
            docstring_options: { warnings: false }
            filters: ["!^_", "^__call__$", "!^(extra_repr|run_job)$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            line_length: 100

nav:
  - Home: README.md
  - Tutorials:
      - docs/tutorials/why-runs-differ.md
      - docs/tutorials/write-an-experiment.md
      - docs/tutorials/grpo.md
      - docs/tutorials/jax-loop.md
  - Inference:
      - docs/commands.md
      - docs/models.md
      - docs/engine.md
      - docs/sampling.md
      - docs/server.md
      - docs/fp8.md
      - docs/lm-eval.md
      - docs/plan.md
  - Training:
      - docs/trainer.md
      - docs/replay.md
      - docs/lora.md
      - docs/data.md
      - docs/training.md
      - docs/trl.md
  - Building blocks:
      - docs/layers.md
      - docs/ranks.md
      - docs/passes.md
      - docs/jax.md
  - Bits:
      - docs/numerics.md
      - docs/orders.md
      - docs/diff.md
      - docs/verify.md
      - docs/testing.md
      - docs/reveal.md
  - Measurements:
      - docs/experiments.md
      - docs/benchmarks.md
      - docs/speed.md
      - docs/results.md
  - Reports:
      - papers/orders-and-invariance.md
      - papers/sp-and-overlap.md
      - papers/predicting-the-h100.md
      - papers/on-policy.md
  - API reference:
      - docs/api.md # pages.py adds a page for each module in its table
  - Development:
      - docs/architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
