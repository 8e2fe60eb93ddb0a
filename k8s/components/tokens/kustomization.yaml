# Bearer tokens, from the key `tokens` of the Secret stopline-tokens. Use it with tls, or they travel in the clear.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: deployment.yaml
