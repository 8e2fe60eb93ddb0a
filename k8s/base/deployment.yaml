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
      # Links to the Service stopline would set STOPLINE_PORT and others, which the server reads as settings.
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
          # This detects a stuck API process. The server exits by itself if the engine's process dies or hangs.
          livenessProbe:
            httpGet: {path: /live, port: probes}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          # A server that cannot start logs the cause in one line, which this makes `kubectl describe pod` show.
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
