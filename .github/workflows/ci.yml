name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  apple-silicon:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install torch==2.13.0 ".[dev]"
      - name: The CPU kernel on NEON
        run: |
          pytest -n 2 tests/lowering/cpu/test_properties.py tests/lowering/cpu/test_precision.py tests/masks
          attnpass selfcheck --device cpu >> "$GITHUB_STEP_SUMMARY"
      - name: MPS, if this runner's Metal can run a kernel
        run: |
          if python -c "import torch; assert torch.ones(9, device='mps').sum() == 9"; then
            attnpass selfcheck --device mps >> "$GITHUB_STEP_SUMMARY"
          else
            echo "Metal is not usable on this runner." >> "$GITHUB_STEP_SUMMARY"
          fi
