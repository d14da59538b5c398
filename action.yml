name: abreast
description: Tells whether a pull request made the benchmarks slower or wrong, by measuring both sides abreast.
branding: { icon: activity, color: blue }

inputs:
  arguments:
    description: More arguments for `abreast ab`. They are split as a shell would, but no shell sees them.
    default: ""
  base:
    description: The revision to compare with. By default, the pull request's base or the commit before a push.
    default: ""
  fail-on:
    description: The findings that fail the job. A pull request cannot change this in pyproject.toml.
    default: regression,outputs,loosened
  working-directory:
    description: The project's folder.
    default: .
  name:
    description: Of the artifact. Each name keeps a comment of its own.
    default: abreast
  merge:
    description: A pattern of artifacts' names. These shards are merged, and nothing is measured.
    default: ""
  comment:
    description: Whether to keep a comment on the pull request, true or false.
    default: "true"
  token:
    description: For fetching the base and for the comment. The benchmarks are not given it.
    default: ${{ github.token }}

outputs:
  exit-status:
    description: abreast's, which is 1 for a finding.
    value: ${{ steps.measure.outputs.exit-status }}
  folder:
    description: Holds run.json and report.html.
    value: ${{ steps.install.outputs.folder }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v7
      with: { python-version: "3.15", update-environment: false }

    - id: install
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        # In a container or on a self-hosted runner, this Python cannot find its own shared library.
        if ! "$PYTHON" -I -c "" 2>/dev/null; then
          export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${PYTHON%/bin/*}/lib"
          echo "LD_LIBRARY_PATH=$LD_LIBRARY_PATH" >> "$GITHUB_ENV"
        fi
        if [ ! -x "$RUNNER_TEMP/abreast/bin/abreast" ]; then
          "$PYTHON" -I -m venv "$RUNNER_TEMP/abreast"
          "$RUNNER_TEMP/abreast/bin/python" -I -m pip install --quiet "${GITHUB_ACTION_PATH}[s3]"
        fi
        echo "folder=$(mktemp -d "$RUNNER_TEMP/results.XXXXXX")" >> "$GITHUB_OUTPUT"

    - id: fetch
      if: github.event_name != 'workflow_run' && inputs.merge == ''
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        ABREAST_BASE: ${{ inputs.base }}
        ABREAST_TOKEN: ${{ inputs.token }}
      run: '"$RUNNER_TEMP/abreast/bin/python" -I -m abreast.cli.action fetch'

    - if: github.event_name != 'workflow_run' && inputs.merge != ''
      uses: actions/download-artifact@v8
      with:
        pattern: ${{ inputs.merge }}
        path: ${{ steps.install.outputs.folder }}.shards

    - id: measure
      if: github.event_name != 'workflow_run'
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        ABREAST_ARGUMENTS: ${{ inputs.arguments }}
        ABREAST_BASE: ${{ steps.fetch.outputs.base }}
        ABREAST_FAIL_ON: ${{ inputs.fail-on }}
        ABREAST_FOLDER: ${{ steps.install.outputs.folder }}
        ABREAST_MERGE: ${{ inputs.merge }}
      run: '"$RUNNER_TEMP/abreast/bin/python" -I -m abreast.cli.action measure'

    - if: github.event_name != 'workflow_run'
      uses: actions/upload-artifact@v7
      continue-on-error: true # the comment and the verdict do not need the artifact
      with:
        name: ${{ inputs.name }}
        path: ${{ steps.install.outputs.folder }}
        if-no-files-found: ignore
        overwrite: true

    - if: github.event_name == 'workflow_run'
      uses: actions/download-artifact@v8
      continue-on-error: true
      with:
        name: ${{ inputs.name }}
        path: ${{ steps.install.outputs.folder }}
        run-id: ${{ github.event.workflow_run.id }}
        github-token: ${{ inputs.token }}

    - if: inputs.comment == 'true'
      shell: bash
      env:
        ABREAST_FOLDER: ${{ steps.install.outputs.folder }}
        ABREAST_NAME: ${{ inputs.name }}
        ABREAST_TOKEN: ${{ inputs.token }}
      run: '"$RUNNER_TEMP/abreast/bin/python" -I -m abreast.cli.action comment'

    - if: github.event_name != 'workflow_run'
      shell: bash
      env:
        STATUS: ${{ steps.measure.outputs.exit-status }}
      run: exit "${STATUS:-3}"
