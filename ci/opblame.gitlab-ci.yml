# Include this file, and give a job `extends: .opblame`. docs/how-to/gate-ci.md has an example.
# With the variables OPBLAME_SERVER and OPBLAME_TOKEN, a server verifies the models. Without them, the runner does.
.opblame:
  image: python:3.11
  variables:
    # What pip installs, such as "opblame[tensorrt-rtx] @ git+URL@TAG". Leave it empty if the image has opblame.
    OPBLAME_PACKAGE: ""
    # One model. Without it, every model in opblame.toml is checked.
    OPBLAME_MODEL: ""
    # More flags, split at white space, such as "--fail-on new".
    OPBLAME_ARGS: ""
    # "true" also keeps the reproducers that hold your weights or data, for all who can see the job's artifacts.
    OPBLAME_PRIVATE_REPRODUCERS: "false"
  script:
    - if [ -n "$OPBLAME_PACKAGE" ]; then pip install --quiet "$OPBLAME_PACKAGE"; fi
    - if [ -n "${OPBLAME_SERVER:-}" ]; then command=submit; else command=verify; fi
    - if [ "$OPBLAME_PRIVATE_REPRODUCERS" = true ]; then only=""; else only=--shareable-only; fi
    - rm -rf opblame-report/reproducers
    - set -f
    - >-
      opblame "$command" --json=opblame-report/report.json --html=opblame-report/report.html
      --junit=opblame-report/junit.xml --markdown=opblame-report/summary.md --repro=opblame-report/reproducers
      $only $OPBLAME_ARGS ${OPBLAME_MODEL:+-- "$OPBLAME_MODEL"}
    - set +f
  artifacts:
    when: always
    expose_as: opblame report
    paths:
      - opblame-report/
    reports:
      junit: opblame-report/junit.xml
