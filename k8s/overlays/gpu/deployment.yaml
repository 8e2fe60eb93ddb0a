apiVersion: apps/v1
kind: Deployment
metadata:
  name: stopline
spec:
  # An extra pod would wait for ever in a cluster with no spare GPU.
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  template:
    spec:
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: stopline
          resources:
            requests: {cpu: "4", memory: 8Gi, ephemeral-storage: 2Gi}
            limits: {cpu: "4", memory: 8Gi, nvidia.com/gpu: 1}
