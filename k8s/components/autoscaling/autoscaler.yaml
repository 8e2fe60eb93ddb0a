apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: stopline
  namespace: stopline
  labels:
    app.kubernetes.io/name: stopline
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: stopline
  minReplicas: 2
  maxReplicas: 8
  # CPU use says nothing here: one stream keeps every thread busy. The metric that asks for more replicas wins.
  metrics:
    - type: Pods
      pods:
        metric: {name: stopline_requests_waiting}
        target: {type: AverageValue, averageValue: "4"}
    # An empty queue alone would shrink a fleet that is just keeping up.
    - type: Pods
      pods:
        metric: {name: stopline_requests_running}
        target: {type: AverageValue, averageValue: "32"}
  behavior:
    # A replica takes a while to load, and the queue stays long until it has.
    scaleUp:
      stabilizationWindowSeconds: 30
      policies:
        - {type: Pods, value: 2, periodSeconds: 120}
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
