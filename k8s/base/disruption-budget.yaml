apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: stopline
spec:
  maxUnavailable: 1
  # A replica that cannot start must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: stopline
