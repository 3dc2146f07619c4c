# Zensical builds the manual's site from this file.
site_name: acclimate
site_description: Adapt a trained vision network to new domains with small adapters.
site_dir: runs/manual
use_directory_urls: false

theme:
  font: false # so that the site works offline
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

extra_css: [site.css]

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
          paths: [src]
          options:
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: index.md
  - Guides:
      - tutorial.md
      - Check: checking.md
      - Adapt: adapting.md
      - Decide: shipping.md
      - Deploy: deploying.md
      - teacher.md
      - transformers.md
      - segmentation.md
      - detection.md
  - Reference:
      - command-line.md
      - python.md
      - api.md
      - networks.md
      - tasks.md
      - data.md
      - labels.md
      - methods.md
      - adapters.md
      - comparing.md
      - serving.md
      - files.md
      - studies.md
      - architecture.md
  - Results:
      - auto: results-auto.md
      - Serving: results-serving.md
      - Other jobs: results.md
      - Speed: speed.md
      - The papers: papers.md
