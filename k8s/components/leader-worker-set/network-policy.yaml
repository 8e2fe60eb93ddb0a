# Ranks reach each other on ports that they choose. Their traffic is not authenticated, so no other pod may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: stopline-ranks
  namespace: stopline
  labels:
    app.kubernetes.io/name: stopline
spec:
  podSelector:
    matchLabels:
      leaderworkerset.sigs.k8s.io/name: stopline-group
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              leaderworkerset.sigs.k8s.io/name: stopline-group
  egress:
    - to:
        - podSelector:
            matchLabels:
              leaderworkerset.sigs.k8s.io/name: stopline-group
