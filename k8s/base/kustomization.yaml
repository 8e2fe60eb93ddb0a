# What both overlays share. It has no resources or image tag of its own: apply an overlay.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: stopline
labels:
  - pairs:
      app.kubernetes.io/name: stopline
    includeSelectors: false
resources:
  - namespace.yaml
  - deployment.yaml
  - services.yaml
  - disruption-budget.yaml
  - network-policy.yaml
# The generated name ends in a hash of these, so a changed setting rolls the pods.
configMapGenerator:
  - name: stopline
    literals:
      - STOPLINE_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
      - STOPLINE_HOST=0.0.0.0
      - STOPLINE_PORT=50051
      - STOPLINE_HTTP_PORT=8000
      - STOPLINE_PROBE_PORT=8001
      # A rollout then gives HTTP callers an error that they retry, and never half an answer.
      - STOPLINE_STRICT_HTTP=true
      - STOPLINE_LOG_FORMAT=json
      # Refuse a request that would queue for longer than this, so that its caller tries another replica.
      - STOPLINE_MAX_WAIT=10
      # A Service balances connections, not calls: a new replica gets work only when callers reconnect.
      - STOPLINE_MAX_CONNECTION_AGE=300
      # Raise terminationGracePeriodSeconds with these two.
      - STOPLINE_DRAIN_DELAY=5
      - STOPLINE_DRAIN_GRACE=45
