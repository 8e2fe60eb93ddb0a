apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: stopline
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: stopline
  policyTypes: [Ingress, Egress]
  ingress:
    # Callers: pods in this namespace, or in one with this label.
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels:
              stopline-caller: "true"
      ports:
        - port: grpc
        - port: http
    # Prometheus. The kubelet's probes come from the node, which no policy holds back.
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: probes
  egress:
    # To any address, since a node's own DNS cache is not a pod.
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    # The model hub: HTTPS to public addresses.
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
      ports:
        - port: 443
