# Add to .gitlab-ci.yml, and fill in the two values under `variables`.
# It expects the result that you last accepted in approved/result.json on the main branch, the
# plan that audit.toml names, the clients that you ship in client/, your copy of sample_client.py,
# and in requirements.txt the exact versions of the libraries that saved the model.
.ldpaudit:
  image: python:3.12 # The version that saved the model.
  variables: # ldpaudit is not on PyPI.
    LDPAUDIT_REPOSITORY: ADDRESS_TO_CLONE_LDPAUDIT_FROM
    LDPAUDIT_COMMIT: COMMIT_TO_INSTALL
  before_script:
    - git clone "$LDPAUDIT_REPOSITORY" /opt/ldpaudit
    - git -C /opt/ldpaudit checkout "$LDPAUDIT_COMMIT"
    # In one command, so that your pins hold and a pickle is read by the version that wrote it.
    - pip install -r requirements.txt /opt/ldpaudit
    - apt-get update && apt-get install -y libpango-1.0-0 libpangoft2-1.0-0 libharfbuzz-subset0

privacy-audit:
  extends: .ldpaudit
  script:
    # A pickle or joblib model needs --trust-model, which lets that file run code in this job.
    - ldpaudit run audit.toml --out reports --format html,pdf,junit,markdown
  # To show an inconclusive audit as a warning, and still stop on a fail or an error:
  # allow_failure:
  #   exit_codes: 3
  artifacts:
    when: always
    paths:
      - reports/
    reports:
      junit: reports/junit.xml

privacy-regressions:
  extends: .ldpaudit
  needs: [privacy-audit]
  when: always
  script:
    # From the main branch, so that a change cannot bring its own baseline.
    - git fetch --depth 1 origin "$CI_DEFAULT_BRANCH"
    - git show FETCH_HEAD:approved/result.json > main.json
    - ldpaudit compare main.json reports/result.json --out reports
  artifacts:
    when: always
    paths:
      - reports/comparison.*
    reports:
      junit: reports/comparison.xml

privacy-client:
  extends: .ldpaudit
  needs: [privacy-audit]
  script:
    # The plan that passed this audit. With any other verdict, export stops the job.
    - ldpaudit export reports/result.json --out exported
    - python sample_client.py
    - ldpaudit verify reports/result.json samples.csv
    # That tested the Python client that you ship. Delete this line if you ship no JavaScript one.
    - cmp exported/plan.mjs client/plan.mjs
