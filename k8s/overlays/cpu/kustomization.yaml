apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
images:
  - name: stopline
    newTag: cpu
configMapGenerator:
  - name: stopline
    behavior: merge
    literals:
      - STOPLINE_DEVICE=cpu
      # A few cores read prompts slowly.
      - STOPLINE_MAX_WAITING_TOKENS=8192
      # Raise the memory limit with these two: docs/operating.md has the formula.
      - STOPLINE_MAX_REQUESTS=256
      - STOPLINE_REQUEST_MEMORY=512
patches:
  - path: deployment.yaml
