- {op: replace, path: /apiVersion, value: leaderworkerset.x-k8s.io/v1}
- {op: replace, path: /kind, value: LeaderWorkerSet}
# The controller makes a Service of this name, so it cannot be stopline.
- {op: replace, path: /metadata/name, value: stopline-group}
- {op: remove, path: /spec/selector}
- {op: remove, path: /spec/strategy}
- {op: remove, path: /spec/minReadySeconds}
- {op: remove, path: /spec/progressDeadlineSeconds}
# A leader is not ready until all its ranks have come.
- {op: add, path: /spec/startupPolicy, value: LeaderCreated}
- op: add
  path: /spec/rolloutStrategy
  value:
    type: RollingUpdate
    # An extra group would wait for ever in a cluster with no spare GPUs.
    rollingUpdateConfiguration: {maxSurge: 0, maxUnavailable: 1}
- op: add
  path: /spec/leaderWorkerTemplate
  value: {size: 2, restartPolicy: RecreateGroupOnPodRestart}
# With no template of its own, the leader takes the workers'.
- {op: move, from: /spec/template, path: /spec/leaderWorkerTemplate/workerTemplate}
