apiVersion: apps/v1
kind: Deployment
metadata:
  name: stopline
spec:
  template:
    spec:
      containers:
        - name: stopline
          env:
            - name: STOPLINE_TLS_CERT
              value: /etc/stopline/tls/tls.crt
            - name: STOPLINE_TLS_KEY
              value: /etc/stopline/tls/tls.key
          volumeMounts:
            - name: tls
              mountPath: /etc/stopline/tls
              readOnly: true
      volumes:
        - name: tls
          secret:
            secretName: stopline-tls
            defaultMode: 0440
