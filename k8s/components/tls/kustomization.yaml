# TLS on the gRPC and HTTP ports, from the Secret stopline-tls.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: deployment.yaml
