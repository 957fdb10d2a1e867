name: opblame
description: Convert models, run them beside a reference and name the operators that make them wrong.
branding:
  icon: crosshair
  color: red

inputs:
  model:
    description: One ONNX, .pt2, TorchScript or Paddle model. Without it, every model in the configuration is checked.
  config:
    description: The file of models and waivers. Without a model, it defaults to opblame.toml.
  args:
    description: More flags, split at white space, such as "--target openvino --precision fp16".
  server:
    description: The address of an opblame server. Without it, the models are verified on the runner.
  token:
    description: The token for that server.
  fail-on:
    description: '"error" fails on any error, "new" only on one that the baseline lacks.'
    default: error
  baseline:
    description: Without a server, the report.json of a run on the default branch. While it is missing, any error fails.
  extras:
    description: Without a server, the extras to install, such as "torch,tensorrt-rtx,openvino".
    default: tensorrt-rtx
  output:
    description: The folder for report.json, report.html, junit.xml, summary.md and the reproducers.
    default: opblame-report

  private-reproducers:
    description: '"true" also writes the reproducers that hold your weights or data. Whoever gets the folder gets those.'
    default: "false"
outputs:
  status:
    description: The exit status. 0 is a pass, 1 a failure, 2 bad usage and 3 an incomplete check.
    value: ${{ steps.check.outputs.status }}

# Inputs reach the scripts as variables only, so that none is read as shell code.
runs:
  using: composite
  steps:
    - name: Install opblame
      shell: bash
      env:
        EXTRAS: ${{ !inputs.server && inputs.extras || '' }}
      run: |
        python3 -m venv "$RUNNER_TEMP/opblame"
        "$RUNNER_TEMP/opblame/bin/pip" install --quiet --constraint "$GITHUB_ACTION_PATH/constraints.txt" \
          "$GITHUB_ACTION_PATH${EXTRAS:+[$EXTRAS]}"

    - name: Check the models
      id: check
      shell: bash
      env:
        MODEL: ${{ inputs.model }}
        CONFIG: ${{ inputs.config }}
        ARGS: ${{ inputs.args }}
        SERVER: ${{ inputs.server }}
        OPBLAME_TOKEN: ${{ inputs.token || env.OPBLAME_TOKEN }}
        FAIL_ON: ${{ inputs.fail-on }}
        BASELINE: ${{ inputs.baseline }}
        OUTPUT: ${{ inputs.output }}
        PRIVATE: ${{ inputs.private-reproducers }}
      run: |
        if [[ -n $SERVER ]]; then
          words=(submit "--server=$SERVER" "--fail-on=$FAIL_ON")
        elif [[ -z $BASELINE ]]; then
          words=(verify "--fail-on=$FAIL_ON")
        elif [[ -f $BASELINE ]]; then
          words=(verify "--baseline=$BASELINE" "--fail-on=$FAIL_ON")
        else
          echo "::notice::There is no baseline yet, so any error fails this step."
          words=(verify)
        fi
        # An earlier run's reproducers would be published as this one's.
        [[ ! -d $OUTPUT/reproducers ]] || find "$OUTPUT/reproducers" -name repro.py -printf '%h\0' | xargs -0r rm -rf --
        [[ $PRIVATE == true ]] || words+=(--shareable-only)
        read -r -d '' -a more <<< "$ARGS" || true
        status=0
        "$RUNNER_TEMP/opblame/bin/opblame" "${words[@]}" ${CONFIG:+"--config=$CONFIG"} \
          "--json=$OUTPUT/report.json" "--html=$OUTPUT/report.html" "--junit=$OUTPUT/junit.xml" \
          "--markdown=$OUTPUT/summary.md" "--repro=$OUTPUT/reproducers" "${more[@]}" ${MODEL:+-- "$MODEL"} || status=$?
        echo "status=$status" >> "$GITHUB_OUTPUT"
        exit "$status"
