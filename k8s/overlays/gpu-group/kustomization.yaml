# The gpu overlay, with each replica split between two pods of one GPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../gpu
components:
  - ../../components/leader-worker-set
configMapGenerator:
  - name: stopline
    behavior: merge
    literals:
      # The default model has 15 heads, which two ranks cannot share.
      - STOPLINE_MODEL=HuggingFaceTB/SmolLM2-1.7B-Instruct
      # 6.4 GB on each rank.
      - STOPLINE_KV_CACHE_TOKENS=65536
