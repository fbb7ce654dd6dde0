# Exports a model, and fails if it differs from PyTorch or must not replace the last release. A tag publishes it.
# For your own model: set the four values under `env`, and install swin-deploy from its git URL in place of ".".
name: parity

on:
  push:
    branches: [main]
    tags: ["model-*"]
  pull_request:

permissions:
  contents: read

env:
  MODEL: microsoft/swin-tiny-patch4-window7-224
  OPTIONS: --precision int8 --batch 1:8:32
  # Your own images, for a classifier in one folder for each class. Left empty, accuracy is not checked.
  IMAGES: ""
  # For masks, boxes or pictures: a folder of right answers, or a COCO file.
  TRUTH: ""

defaults:
  run:
    shell: bash # Named, it also fails a step on an error inside a pipe.

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 60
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
        run: pip install ".[coco]"
      - name: Fetch the last release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          tag=$(gh release list --limit 1000 --exclude-drafts --json tagName \
            --jq 'map(.tagName | select(startswith("model-")))[0] // ""')
          if [ -n "$tag" ]; then
            mkdir released
            gh release download "$tag" --pattern bundle.tar.gz --output - | tar -xz -C released
          fi
      - name: Export
        run: |
          read -ra options <<< "$OPTIONS"
          swin-deploy export --model "$MODEL" "${options[@]}" ${IMAGES:+--check-data "$IMAGES"} ${TRUTH:+--truth "$TRUTH"} \
            --output bundle | sed 's/^/    /' | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Compare with the last release
        run: |
          printf '\n## Against the last release\n\n' >> "$GITHUB_STEP_SUMMARY"
          if [ -d released ]; then
            swin-deploy compare bundle released ${IMAGES:+--data "$IMAGES"} ${TRUTH:+--truth "$TRUTH"} \
              --junit compare.xml | sed 's/^/    /' | tee -a "$GITHUB_STEP_SUMMARY"
          else
            echo "This would be the first release." >> "$GITHUB_STEP_SUMMARY"
          fi
      - name: Write the report
        if: ${{ !cancelled() && hashFiles('bundle/manifest.json') != '' }}
        run: |
          bundles=(bundle)
          if [ -d released ]; then bundles+=(released); fi
          swin-deploy report "${bundles[@]}" ${IMAGES:+--data "$IMAGES"} ${TRUTH:+--truth "$TRUTH"} --output report.html
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: |
            report.html
            compare.xml
      - uses: actions/upload-artifact@v4
        with:
          name: bundle
          path: bundle

  release:
    if: github.ref_type == 'tag'
    needs: gate
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: bundle
          path: bundle
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          tar -czf bundle.tar.gz -C bundle .
          gh release create "$GITHUB_REF_NAME" bundle.tar.gz --repo "$GITHUB_REPOSITORY" --notes ""
