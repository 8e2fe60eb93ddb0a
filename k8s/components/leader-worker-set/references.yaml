# Tells kustomize where the settings' generated name goes.
nameReference:
  - kind: ConfigMap
    version: v1
    fieldSpecs:
      # It knows an object by the kind that it first had.
      - kind: Deployment
        path: spec/leaderWorkerTemplate/workerTemplate/spec/containers/envFrom/configMapRef/name
