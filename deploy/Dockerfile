# One image for the Prefect server and worker, the Dask scheduler and its workers.
# From the project's root: docker build -f deploy/Dockerfile -t distreg .
FROM python:3.13-slim

COPY requirements.lock pyproject.toml README.md LICENSE /opt/distreg/
COPY distreg_dask /opt/distreg/distreg_dask
COPY storage /opt/distreg/storage
COPY flows /opt/distreg/flows
COPY deploy/prefect.yaml /opt/distreg/deploy/
RUN pip install --no-cache-dir --constraint /opt/distreg/requirements.lock "/opt/distreg[anndata,xlsx]" \
    && install --directory --mode 1777 /state /data

# /state can be written by any user, so that a container may run as the owner of its data.
ENV HOME=/state \
    PREFECT_HOME=/state/prefect \
    NUMBA_CACHE_DIR=/state/numba \
    DO_NOT_TRACK=1 \
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS=false
USER 1000:1000
WORKDIR /data
CMD ["distreg", "--help"]
