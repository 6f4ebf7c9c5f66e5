name: Publish to the Comfy Registry

on:
  push:
    tags: ["v*.*.*"]

permissions:
  contents: read

jobs:
  publish:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the version in pyproject.toml
        run: grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - uses: Comfy-Org/publish-node-action@main
        with:
          personal_access_token: ${{ secrets.REGISTRY_ACCESS_TOKEN }}
