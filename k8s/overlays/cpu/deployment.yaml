apiVersion: apps/v1
kind: Deployment
metadata:
  name: stopline
spec:
  template:
    spec:
      containers:
        - name: stopline
          # The server takes its threads and its KV cache from the limits. Whole cores, and requests equal to limits:
          # a thread that waits for a core stalls the whole step.
          # The default model has 0.7 GB of weights, and a KV cache of 1.3 GB for 16,384 tokens.
          # The front end and its workers take 3.4 GB at worst.
          resources:
            requests: {cpu: "4", memory: 6Gi, ephemeral-storage: 2Gi}
            limits: {cpu: "4", memory: 6Gi}
