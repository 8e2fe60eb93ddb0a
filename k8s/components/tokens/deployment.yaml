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
            - name: STOPLINE_TOKEN_FILE
              value: /etc/stopline/tokens/tokens
          volumeMounts:
            - name: tokens
              mountPath: /etc/stopline/tokens
              readOnly: true
      volumes:
        - name: tokens
          secret:
            secretName: stopline-tokens
            defaultMode: 0440
