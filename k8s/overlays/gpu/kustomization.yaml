apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
images:
  - name: stopline
    newTag: cuda
configMapGenerator:
  - name: stopline
    behavior: merge
    literals:
      # Not auto: a pod that cannot see its GPU must fail, and not serve slowly on the CPU.
      - STOPLINE_DEVICE=cuda
      # 5.4 GB for the default model in 16 bits.
      - STOPLINE_KV_CACHE_TOKENS=131072
      # Raise the memory limit with these two: docs/operating.md has the formula.
      - STOPLINE_MAX_REQUESTS=1024
      - STOPLINE_REQUEST_MEMORY=1024
patches:
  - path: deployment.yaml
