# Needs the Prometheus Operator, and the service-monitor component.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - rules.yaml
