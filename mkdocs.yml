# `make docs` gathers the pages in build/docs as they lie in the repository, so that their links hold in both places.
# It also generates the report there.
site_name: capsbench
docs_dir: build/docs
site_dir: build/site
use_directory_urls: false
not_in_nav: report/report.md
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]
markdown_extensions: [pymdownx.superfences, pymdownx.highlight, tables, toc]
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {heading_level: 3, show_source: false, show_root_heading: true, show_bases: false, separate_signature: true, show_signature_annotations: true, filters: ["!^_"], members_order: source, docstring_style: null}
nav:
  - Overview: README.md
  - docs/start.md
  - docs/studies.md
  - docs/data.md
  - docs/pretrained.md
  - docs/extending.md
  - docs/protocol.md
  - docs/findings.md
  - docs/leaderboard.md
  - docs/speed.md
  - docs/reference.md
  - docs/development.md
  - Results:
      - The tables: results/README.md
      - The full report: report/index.html
  - CHANGELOG.md
  - CONTRIBUTING.md
