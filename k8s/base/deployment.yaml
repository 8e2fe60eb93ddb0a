apiVersion: apps/v1
kind: Deployment
metadata:
  name: stopline
spec:
  replicas: 2
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  # Callers must have found a new replica before an old one goes.
  minReadySeconds: 10
  # Longer than an image pull and the startup probe together.
  progressDeadlineSeconds: 1500
  selector:
    matchLabels:
      app.kubernetes.io/name: stopline
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stopline
    spec:
      # The drain's delay and grace, and 10 s to send the last replies and exit.
      terminationGracePeriodSeconds: 60
      # Links to a Service named stopline would be variables named STOPLINE_*, as the settings are.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: stopline
          matchLabelKeys: [pod-template-hash]
      containers:
        - name: stopline
          image: stopline
          args: [serve]
          envFrom:
            - configMapRef:
                name: stopline
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: stopline-hub
                  key: token
                  optional: true
          ports:
            - name: grpc
              containerPort: 50051
            - name: http
              containerPort: 8000
            # Plaintext even under TLS. It has the probes and the metrics, and generates nothing.
            - name: probes
              containerPort: 8001
          # 15 minutes to fetch and load the model.
          startupProbe:
            httpGet: {path: /health, port: probes}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: probes}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          # This finds a stuck front end. The server itself exits if its batcher dies or hangs.
          livenessProbe:
            httpGet: {path: /live, port: probes}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          # A refusal to start is one line of the log, which `kubectl describe pod` then shows.
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: cache
              mountPath: /cache
            - name: tmp
              mountPath: /tmp
      volumes:
        # The model and the compiled kernels. On disk: a volume in memory would count against the memory limit.
        - name: cache
          emptyDir:
            sizeLimit: 10Gi
        - name: tmp
          emptyDir:
            sizeLimit: 1Gi
