name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint

  test:
    name: ${{ matrix.os }}, ${{ matrix.dependencies }} dependencies
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        dependencies: [lowest, newest]
        include:
          - dependencies: lowest
            python: "3.11"
          - dependencies: newest
            python: "3.13"
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: ${{ matrix.python }}
          activate-environment: true
      # Only what poolcli runs on is held low. The packages that just the tests need stay new.
      - if: matrix.dependencies == 'lowest'
        run: >-
          uv pip compile pyproject.toml --extra zarr --extra cluster --resolution lowest-direct
          --output-file lowest.txt
      - run: uv pip install --editable ".[dev]" ${{ matrix.dependencies == 'lowest' && '--constraints lowest.txt' || '' }}
      - run: python -m pytest -q -n auto --dist worksteal
