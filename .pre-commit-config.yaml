# The hooks run the tools that `make install` puts in .venv, so their versions are those of CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: lint
        name: make lint (import order and types)
        entry: make lint
        language: system
        files: '\.py$|^pyproject\.toml$'
        pass_filenames: false
