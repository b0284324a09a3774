# An hourly `distreg run` on a standing Dask cluster, with the study and its files on S3.
#
#     kubectl create configmap distreg-config --from-file=config.toml
#     kubectl create secret generic distreg-s3 --from-env-file=s3.env
#     kubectl apply -f deploy/kubernetes.yaml
#     kubectl create job distreg-first-run --from=cronjob/distreg-refresh
#
# For a second study, copy the CronJob and the config map, and name both after it.
# `distreg` stands for the image of deploy/Dockerfile, in a registry that the cluster can reach.
apiVersion: apps/v1
kind: Deployment
metadata: {name: distreg-scheduler}
spec:
  selector:
    matchLabels: {app: distreg, role: scheduler}
  template:
    metadata:
      labels: {app: distreg, role: scheduler}
    spec:
      containers:
        - name: scheduler
          image: distreg
          command: [dask, scheduler, --port, "8786", --no-dashboard]
---
apiVersion: v1
kind: Service
metadata: {name: distreg-scheduler}
spec:
  selector: {app: distreg, role: scheduler}
  ports: [{port: 8786}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: distreg-workers}
spec:
  replicas: 4
  selector:
    matchLabels: {app: distreg, role: worker}
  template:
    metadata:
      labels: {app: distreg, role: worker}
    spec:
      containers:
        - name: worker
          image: distreg
          command: [dask, worker, "tcp://distreg-scheduler:8786", --nthreads, "1", --memory-limit, 4GiB, --no-dashboard]
          envFrom: [{secretRef: {name: distreg-s3}}]
          resources:
            limits: {cpu: "1", memory: 4Gi}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: distreg-refresh}
spec:
  schedule: "0 * * * *"
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 1800
  jobTemplate:
    spec:
      # A job that hung would hold back all later ones. The flow's own deadline comes first.
      activeDeadlineSeconds: 22200
      backoffLimit: 0  # The flow retries I/O faults itself, and a breached check would only recur.
      template:
        metadata:
          labels: {app: distreg, role: driver}
        spec:
          restartPolicy: Never
          containers:
            - name: refresh
              image: distreg
              command: [distreg, run, /config/config.toml, --scheduler, "tcp://distreg-scheduler:8786"]
              env: [{name: DISTREG_DEADLINE, value: 6h}]
              envFrom: [{secretRef: {name: distreg-s3}}]
              volumeMounts: [{name: config, mountPath: /config}]
          volumes: [{name: config, configMap: {name: distreg-config}}]
---
# Whoever reaches a Dask port can run code there, so only distreg's own pods may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: distreg}
spec:
  podSelector:
    matchLabels: {app: distreg}
  ingress:
    - from: [{podSelector: {matchLabels: {app: distreg}}}]
