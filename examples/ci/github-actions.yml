# Copy to .github/workflows/audit.yml, and fill in the two values under `env`. They are written
# here, and not in repository variables, because a fork's pull request gets no variables.
# It expects the result that you last accepted in approved/result.json on the main branch, the
# plan that audit.toml names, the clients that you ship in client/, your copy of sample_client.py,
# and in requirements.txt the exact versions of the libraries that saved the model.
name: Privacy audit
on: pull_request
permissions:
  contents: read
env:
  # ldpaudit is not on PyPI. A fork's pull request gets no secrets either, so this address must
  # need no password.
  LDPAUDIT_REPOSITORY: ADDRESS_TO_CLONE_LDPAUDIT_FROM
  LDPAUDIT_COMMIT: COMMIT_TO_INSTALL

jobs:
  audit:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12" # The version that saved the model.
      # In one command, so that your pins hold and a pickle is read by the version that wrote it.
      - name: Install ldpaudit and the model's libraries
        run: |
          git clone "$LDPAUDIT_REPOSITORY" "$RUNNER_TEMP/ldpaudit"
          git -C "$RUNNER_TEMP/ldpaudit" checkout "$LDPAUDIT_COMMIT"
          pip install -r requirements.txt "$RUNNER_TEMP/ldpaudit"
          sudo apt-get update && sudo apt-get install -y libpango-1.0-0 libpangoft2-1.0-0 libharfbuzz-subset0
      # The verdict also appears on the job's summary page. A pickle or joblib model needs
      # --trust-model, which lets that file run code in this job.
      - name: Audit
        run: ldpaudit run audit.toml --out reports --format html,pdf,junit,markdown
      # From the main branch, so that a change cannot bring its own baseline.
      - name: Compare with the main branch
        if: ${{ !cancelled() }}
        env:
          MAIN: ${{ github.event.repository.default_branch }}
        run: |
          git fetch --depth 1 origin "$MAIN"
          git show FETCH_HEAD:approved/result.json > main.json
          ldpaudit compare main.json reports/result.json --out reports
      # Against the plan that passed this audit. sample_client.py tests the Python client that you
      # ship, and cmp the JavaScript one: delete that line if you ship none.
      - name: Verify the client
        if: ${{ !cancelled() }}
        run: |
          ldpaudit export reports/result.json --out exported
          python sample_client.py
          ldpaudit verify reports/result.json samples.csv
          cmp exported/plan.mjs client/plan.mjs
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: privacy-audit
          path: reports/
