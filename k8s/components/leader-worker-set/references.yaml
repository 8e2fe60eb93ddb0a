# Tells kustomize where the settings' generated name goes.
nameReference:
  - kind: ConfigMap
    version: v1
    fieldSpecs:
      # kustomize matches an object by its original kind, from before the patch.
      - kind: Deployment
        path: spec/leaderWorkerTemplate/workerTemplate/spec/containers/envFrom/configMapRef/name
