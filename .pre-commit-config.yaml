# The hooks use the tools of the test environment, so they have the versions that CI has.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: bash -c '"$(scripts/environment main)" -m ruff check --fix --force-exclude "$@"' --
        language: system
        types: [python]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: bash -c '"$(scripts/environment main)" -m ruff format --force-exclude "$@"' --
        language: system
        types: [python]
        require_serial: true
      - id: mypy
        name: mypy
        entry: bash -c '"$(scripts/environment main)" -m mypy'
        language: system
        files: ^(seqtrain|scripts/benchmarks)/
        pass_filenames: false
      - id: flags-page
        name: docs/flags.md
        entry: bash -c '"$(scripts/environment main)" scripts/write_flags_page'
        language: system
        files: ^seqtrain/config/
        pass_filenames: false
