# A Grafana dashboard, in a ConfigMap with the label that Grafana's dashboard sidecar looks for.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: stopline-dashboard
    namespace: stopline
    files:
      - stopline.json
    options:
      # With a hash in the name, each change would leave the old ConfigMap behind, and Grafana would load both.
      disableNameSuffixHash: true
      labels:
        app.kubernetes.io/name: stopline
        grafana_dashboard: "1"
