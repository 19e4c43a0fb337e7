# Copy to .github/workflows/monitor.yml, and fill in the three values under `env`.
# It expects the audit of the deployed plan in approved/result.json. It needs no model and no raw
# values, but the responses are still personal data, so they are not uploaded.
name: Privacy monitor
on:
  schedule:
    - cron: "17 6 * * 1" # Every Monday.
  workflow_dispatch:
permissions:
  contents: read
env:
  # ldpaudit is not on PyPI.
  LDPAUDIT_REPOSITORY: ADDRESS_TO_CLONE_LDPAUDIT_FROM
  LDPAUDIT_COMMIT: COMMIT_TO_INSTALL
  # It prints CSV with a row for each recent response: response_0 and so on, `question` if the plan
  # asks, and the audit's public group columns.
  FETCH_RESPONSES: COMMAND_THAT_PRINTS_THE_RESPONSES

jobs:
  monitor:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install ldpaudit
        run: pip install "git+$LDPAUDIT_REPOSITORY@$LDPAUDIT_COMMIT"
      # The verdict also appears on the job's summary page.
      - name: Compare the responses with the audit
        run: |
          sh -c "$FETCH_RESPONSES" > collected.csv
          ldpaudit monitor approved/result.json collected.csv --out reports
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: privacy-monitor
          path: reports/monitor.*
