# Publishes the pip index of all releases on Pages. It follows `wheels` instead of being a part of it, because
# the github-pages environment admits only the default branch, and so no run on a tag.
name: index

on:
  workflow_run:
    workflows: [wheels]
    types: [completed]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  index:
    if: github.event_name == 'workflow_dispatch' || github.event.workflow_run.conclusion == 'success'
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      pages: write
      id-token: write
    environment: github-pages
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - name: Write the index from all releases
        run: |
          gh api --paginate --slurp "repos/$GITHUB_REPOSITORY/releases" > releases.json
          python3 tools/write_index.py releases.json site
      - uses: actions/upload-pages-artifact@v3
        with:
          path: site
      - uses: actions/deploy-pages@v4
