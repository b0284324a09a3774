# The deployments. `python deploy/up.py CONFIG` registers them; for a server of your own, run this
# once for each study:
#
#     DISTREG_CONFIG=/absolute/path/config.toml DISTREG_SCHEDULER=tcp://host:8786 \
#         prefect --no-prompt deploy --all --prefect-file deploy/prefect.yaml
#
# With DISTREG_SCHEDULER empty, the config's [compute] says where the work is done.
name: distreg
pull: []  # The flows come with the installed package.

# `refresh`, `embed` and `score` run on request, for the study that was deployed last.
deployments:
  - name: refresh
    description: Add new files, check the model in service, fit and predict.
    entrypoint: distreg_flows.flows.refresh
    parameters: &study
      config: "{{ $DISTREG_CONFIG }}"
      scheduler: "{{ $DISTREG_SCHEDULER }}"
    concurrency_limit: {limit: 1, collision_strategy: CANCEL_NEW}
    work_pool: {name: distreg}
    # This step registers the three flows under the study's own name too. It schedules that
    # refresh, or that embed if the config has [embed] and no target, and starts its first run.
    push:
      - distreg_flows.deployments.register:
          <<: *study
          work_pool: distreg
          interval: 3600  # Or, for example, cron: "0 4 * * *"

  - name: embed
    description: Add new files, embed their bags and write the vectors. It needs no labels.
    entrypoint: distreg_flows.flows.embed
    parameters: *study
    concurrency_limit: {limit: 1, collision_strategy: CANCEL_NEW}
    work_pool: {name: distreg}

  - name: score
    description: Predict the bags in some files. Give it `files` and `output`.
    entrypoint: distreg_flows.flows.score
    parameters: *study
    concurrency_limit: {limit: 1, collision_strategy: ENQUEUE}
    work_pool: {name: distreg}
