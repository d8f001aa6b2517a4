name: macOS

on: [push, pull_request, workflow_dispatch]

permissions:
  contents: read

jobs:
  test:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install 1.95 --profile minimal --no-self-update && rustup default 1.95
      - id: build
        run: cargo build --locked --workspace --all-targets
      # With CI set, the tests would demand tools that are installed only on Linux.
      - run: env -u CI cargo test --locked --workspace --no-fail-fast
      - name: Check Metal's kernels
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: |
          target/debug/axletree devices
          target/debug/axletree check --device MTL0
          target/debug/axletree check --device MTL0 -m random:tiny:Q4_K
      # With --strict, an op that falls back to the CPU is an error.
      - name: Run a real model on Metal
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        env:
          MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
        # Naming the shell turns on pipefail.
        shell: bash
        run: |
          target/debug/axletree check --device MTL0 -m "$MODEL"
          target/debug/axletree run --device MTL0 --strict -m "$MODEL" --quantize q8_0 --temp 0 -n 24 \
            -p "What is the capital of France?" </dev/null | tee answer.txt
          grep -q Paris answer.txt
