# `buf generate` writes the stubs into gen/, with the plugin versions in go.mod.
version: v2
clean: true
inputs:
  - directory: ../../protos
managed:
  enabled: true
  override:
    - file_option: go_package_prefix
      value: example/client/gen
plugins:
  - local: [go, tool, protoc-gen-go]
    out: gen
    opt: paths=source_relative
  - local: [go, tool, protoc-gen-go-grpc]
    out: gen
    opt: paths=source_relative
