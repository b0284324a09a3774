# DISTREG_FOLDER holds config.toml, and the study and its inbox unless those are on S3:
#
#     DISTREG_FOLDER=/srv/cells DISTREG_USER=$(id -u):$(id -g) docker compose -f deploy/compose.yaml up
#
# The services listen on the project's own network. Only Prefect is published, and on loopback.
name: distreg

x-service: &service
  build: {context: .., dockerfile: deploy/Dockerfile}
  user: ${DISTREG_USER:-1000:1000}
  restart: unless-stopped
  volumes:
    - ${DISTREG_FOLDER:?the folder that holds config.toml}:/data
  environment:
    PREFECT_API_URL: http://prefect:4200/api
    DISTREG_CONFIG: /data/config.toml
    DISTREG_SCHEDULER: tcp://dask-scheduler:8786
    # Passed on from the caller's environment, if they are set there.
    DISTREG_DEADLINE:
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_SESSION_TOKEN:
    AWS_DEFAULT_REGION:
    AWS_ENDPOINT_URL:

services:
  prefect:
    <<: *service
    command: prefect server start --host 0.0.0.0 --port 4200
    environment:
      PREFECT_UI_API_URL: http://127.0.0.1:4200/api
      PREFECT_UI_STATIC_DIRECTORY: /state/ui
      # Runs keep their deployment's slot through a restart of the server.
      PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE: prefect.server.concurrency.lease_storage.filesystem
    ports: ["127.0.0.1:4200:4200"]
    volumes: ["prefect:/state"]
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:4200/api/health').raise_for_status()"]
      interval: 5s
      retries: 60

  prefect-worker:
    <<: *service
    command: prefect worker start --pool distreg --type process --install-policy never
    depends_on:
      prefect: {condition: service_healthy}
    healthcheck:  # Healthy once it has created its pool.
      test: [CMD, python, -c, "import httpx; httpx.get('http://prefect:4200/api/work_pools/distreg').raise_for_status()"]
      interval: 5s
      retries: 60

  register:
    <<: *service
    command: prefect --no-prompt deploy --all --prefect-file /opt/distreg/deploy/prefect.yaml
    restart: "no"
    depends_on:
      prefect-worker: {condition: service_healthy}

  dask-scheduler:
    <<: *service
    command: dask scheduler --port 8786 --no-dashboard

  dask-worker:
    <<: *service
    command: dask worker tcp://dask-scheduler:8786 --nthreads 1 --memory-limit 4GB --no-dashboard
    deploy: {replicas: 2}
    depends_on: [dask-scheduler]

volumes:
  prefect:
