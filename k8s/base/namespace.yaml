apiVersion: v1
kind: Namespace
metadata:
  name: stopline
  labels:
    pod-security.kubernetes.io/enforce: restricted
    # Enforcement sees only pods. This makes `kubectl apply` warn about a Deployment whose pods would be refused.
    pod-security.kubernetes.io/warn: restricted
