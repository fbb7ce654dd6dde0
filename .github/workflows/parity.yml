# Exports one model at every precision, and fails if any build drifts from eager PyTorch.
# For your own model: set MODEL and IMAGES, and install swin-deploy from its git URL instead of ".".
name: parity

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  MODEL: microsoft/swin-tiny-patch4-window7-224
  # A folder of your own images. Left empty, the checks use seeded synthetic ones.
  IMAGES: ""

jobs:
  parity:
    name: ${{ matrix.precision }} on ${{ matrix.backend }} at ${{ matrix.size }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        size: ["224", "256x320"]
        precision: [fp32, fp16, int8]
        backend: [onnxruntime]
        include:
          - { size: "224", precision: fp16, backend: tensorrt }
    env:
      SIZE: ${{ matrix.size }}
      PRECISION: ${{ matrix.precision }}
      BACKEND: ${{ matrix.backend }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: hub-${{ env.MODEL }}
      - name: Install
        run: pip install .
      - name: Install TensorRT for RTX, which builds without a GPU
        if: matrix.backend == 'tensorrt'
        run: pip install tensorrt-rtx
      - name: Export
        run: >-
          swin-deploy export --model "$MODEL" --size "$SIZE" --precision "$PRECISION" --backend "$BACKEND"
          --batch 1:8:32 ${IMAGES:+--check-data "$IMAGES"} --json > export.json
      - name: Verify
        run: swin-deploy verify bundle ${IMAGES:+--data "$IMAGES"} --layers --junit parity.xml --json > parity.json
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: parity-${{ matrix.backend }}-${{ matrix.precision }}-${{ matrix.size }}
          path: |
            export.json
            parity.json
            parity.xml
