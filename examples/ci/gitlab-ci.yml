# Add to .gitlab-ci.yml. ldpaudit is not on PyPI, so set the CI/CD variables
# LDPAUDIT_REPOSITORY, the address to clone it from, and LDPAUDIT_COMMIT.
privacy-audit:
  image: python:3.12
  before_script:
    - git clone "$LDPAUDIT_REPOSITORY" /opt/ldpaudit
    - git -C /opt/ldpaudit checkout "$LDPAUDIT_COMMIT"
    - pip install /opt/ldpaudit
    - apt-get update && apt-get install -y libpango-1.0-0 libpangoft2-1.0-0 libharfbuzz-subset0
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
