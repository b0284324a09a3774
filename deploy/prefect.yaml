# The deployments. `python deploy/up.py CONFIG` registers them; for a server of your own:
#
#     DISTREG_CONFIG=/absolute/path/config.toml DISTREG_SCHEDULER=tcp://host:8786 \
#         prefect --no-prompt deploy --all --prefect-file deploy/prefect.yaml
#
# With DISTREG_SCHEDULER empty, the config's [compute] says where the work is done.
name: distreg
pull: []  # The flows come with the installed package.

deployments:
  - name: refresh
    description: Add new files, check the model in service, fit and predict.
    entrypoint: distreg_flows.flows.refresh
    parameters: &study
      config: "{{ $DISTREG_CONFIG }}"
      scheduler: "{{ $DISTREG_SCHEDULER }}"
    schedules:
      - interval: 3600
    # A run that overlaps another is dropped, since the next run will find the same files.
    concurrency_limit: {limit: 1, collision_strategy: CANCEL_NEW}
    work_pool: {name: distreg}

  - name: score
    description: Predict the bags in some files. Give it `files` and `output`.
    entrypoint: distreg_flows.flows.score
    parameters: *study
    # Each run has files of its own, so it waits its turn.
    concurrency_limit: {limit: 1, collision_strategy: ENQUEUE}
    work_pool: {name: distreg}
