apiVersion: apps/v1
kind: Deployment
metadata:
  name: stopline
spec:
  template:
    spec:
      # Ranks are better close together.
      topologySpreadConstraints: null
      containers:
        - name: stopline
          # The controller puts its LWS_ variables before these.
          env:
            - {name: STOPLINE_TENSOR_PARALLEL, value: $(LWS_GROUP_SIZE)}
            - {name: WORLD_SIZE, value: $(LWS_GROUP_SIZE)}
            - {name: RANK, value: $(LWS_WORKER_INDEX)}
            - {name: MASTER_ADDR, value: $(LWS_LEADER_ADDRESS)}
            - {name: MASTER_PORT, value: "29500"}
          volumeMounts:
            - name: shm
              mountPath: /dev/shm
      volumes:
        # NCCL's buffers outgrow a container's 64 MiB. What is used counts against the memory limit.
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: 1Gi
