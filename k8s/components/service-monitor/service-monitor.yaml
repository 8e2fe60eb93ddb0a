apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: stopline
  namespace: stopline
  labels:
    app.kubernetes.io/name: stopline
spec:
  # Makes it job="stopline", which the alerts look for.
  jobLabel: app.kubernetes.io/name
  # One of the two Services, or each pod would be counted twice.
  selector:
    matchLabels:
      app.kubernetes.io/name: stopline
      app.kubernetes.io/component: replicas
  endpoints:
    - port: probes
      path: /metrics
      interval: 15s
