# Needs an adapter that serves the two metrics through the custom metrics API.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - autoscaler.yaml
patches:
  # Otherwise every `kubectl apply` would undo the autoscaler's choice.
  - target: {kind: Deployment, name: stopline}
    patch: |
      - op: remove
        path: /spec/replicas
