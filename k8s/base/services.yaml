# One address, balanced by connection.
apiVersion: v1
kind: Service
metadata:
  name: stopline
spec:
  selector:
    app.kubernetes.io/name: stopline
  ports:
    - name: grpc
      port: 50051
      targetPort: grpc
    - name: http
      port: 8000
      targetPort: http
---
# An address for each ready replica, for gRPC clients that balance by call, and for Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: stopline-headless
  labels:
    app.kubernetes.io/component: replicas
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: stopline
  ports:
    - name: grpc
      port: 50051
      targetPort: grpc
    - name: probes
      port: 8001
      targetPort: probes
