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
      # A few cores read prompts slowly. A caller is better refused, and sent to another replica, than queued for minutes.
      - STOPLINE_MAX_WAITING_TOKENS=8192
patches:
  - path: deployment.yaml
