# Each replica becomes a group of two pods, with one rank in each. Needs the LeaderWorkerSet controller.
# List it last: other components patch the Deployment, which this one replaces.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - network-policy.yaml
configurations:
  - references.yaml
patches:
  - path: ranks.yaml
  - path: from-deployment.yaml
    target: {kind: Deployment, name: stopline}
    options: {allowKindChange: true, allowNameChange: true}
  # Only leaders take calls, and have metrics.
  - target: {kind: Service}
    patch: |
      - op: add
        path: /spec/selector/leaderworkerset.sigs.k8s.io~1worker-index
        value: "0"
  - target: {kind: HorizontalPodAutoscaler}
    patch: |
      - op: replace
        path: /spec/scaleTargetRef
        value: {apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: stopline-group}
