site_name: lightning-sdr
site_description: Adaptive weight noise and evolutional dropout for PyTorch Lightning
site_dir: build/site
use_directory_urls: false # The pages then open from a folder, with no server.
exclude_docs: tools/
hooks: [docs/tools/pages.py]
watch: [README.md, examples, lightning_sdr]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's anchors, so that a link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/tools/compare_signature.py, docs/tools/inherited_arguments.py]
            filters:
              - "!^_"
              # What only the engine and Lightning call.
              - "!^(check|begin|figures|draws_as_deployed|drained_below|describe|uses|backward)$"
            heading_level: 3
            inherited_members: [sigma, sampled, exact, summary, round_weights, to_torchao, to_onnx, save_pretrained]
            members_order: source
            merge_init_into_class: true
            docstring_section_style: list
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - Noise in your own model: first-steps.md
      - From photos to a model in use: tutorial.md
  - Methods:
      - when-does-noise-help.md
      - sdr.md
      - evolutional-dropout.md
      - low-bit.md
      - rules.md
  - How to:
      - Compare methods: compare.md
      - Train from the command line: training.md
      - hugging-face.md
      - own-rule.md
      - Reproduce the papers: papers.md
      - Examples: examples.md
  - Reference:
      - terms.md
      - Python API: api.md
      - command-line.md
      - Options and reports of compare: compare-reference.md
      - models.md
      - data.md
      - compatibility.md
      - limits.md
      - architecture.md
  - Results:
      - results.md
      - performance.md
