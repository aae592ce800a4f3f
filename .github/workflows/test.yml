name: Test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 3 * * 1"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      # PyPI's torch brings CUDA along, and three copies of that need the runner's larger disk.
      SEQTRAIN_ENVS: /mnt/seqtrain-envs
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # fairseq needs 3.10.
          python-version: |
            3.10
            3.11
      - run: sudo install -d -o "$USER" "$SEQTRAIN_ENVS"
      - run: scripts/test ${{ github.event_name == 'schedule' && '--all' || '' }}
