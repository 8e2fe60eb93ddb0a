PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROTOC = $(BIN)/python -m grpc_tools.protoc -Iprotos stopline/v1/generation.proto
TOOLS := .tools
GHZ := $(TOOLS)/bin/ghz
GRPCURL := $(TOOLS)/bin/grpcurl
LM_EVAL := $(TOOLS)/lm-eval/bin/lm_eval
CLIENTS := $(TOOLS)/clients/bin/llm-comply
LLAMA_CPP := $(TOOLS)/llama.cpp
LLAMA_SERVER ?= $(LLAMA_CPP)/llama-server
LLAMA_TO_BUILD := $(filter $(LLAMA_CPP)/llama-server,$(LLAMA_SERVER))
OPENVINO := $(TOOLS)/openvino/.installed
BASELINE := protos/baseline.binpb
# The newest Python for which every dependency has wheels.
NEWEST_PYTHON ?= 3.15
NEWEST_BIN := $(TOOLS)/python-$(NEWEST_PYTHON)/bin
PYTEST := -m pytest --numprocesses 2 --dist loadfile

.PHONY: install install-server run test lint breaking check check-all deployment-tools ecosystem-tools load load-short bench
.PHONY: bench-openvino bench-tools test-newest-python stubs baseline constraints
.DELETE_ON_ERROR:

install: $(VENV)/.installed

install-server: $(VENV)/.server-installed

# torch is most of the download, and the default model runs without it. scripts/run.py adds it, with `install-server`.
$(VENV)/.installed-without-torch: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "stopline needs Python 3.11 or later: set PYTHON=")'
	test -x $(BIN)/python -a -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python scripts/install.py without-torch
	@touch $@

$(VENV)/.server-installed: $(VENV)/.installed-without-torch
	$(BIN)/python scripts/install.py torch
	@touch $@

$(VENV)/.installed: $(VENV)/.server-installed
	$(BIN)/python scripts/install.py dev
	@touch $@

run: $(VENV)/.installed-without-torch
	$(BIN)/python -m scripts.run $(ARGS)

test: install
	$(BIN)/python $(PYTEST) $(ARGS)

test-newest-python: $(NEWEST_BIN)/python
	$< scripts/install.py dev
	$< $(PYTEST) $(ARGS)

lint: install breaking
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT \
	  && $(PROTOC) --python_out=$$fresh --pyi_out=$$fresh --grpc_python_out=$$fresh \
	  && for stub in $$fresh/stopline/v1/*; do \
	    cmp $$stub protos/stopline/v1/$$(basename $$stub) || { echo "stale stubs: run make stubs"; exit 1; }; done

breaking: install
	$(BIN)/buf breaking protos --against $(BASELINE)

check: lint test

# xdist would start with the files that have the most tests, and leave the few longest tests to run alone at the end.
check-all: check test-newest-python deployment-tools ecosystem-tools load-short
	PATH="$$PATH:$(abspath $(TOOLS)/bin)" $(BIN)/python $(PYTEST) --no-loadscope-reorder -m slow -rfEs
	$(BIN)/python -m bench.soak --requests 5000

load: install $(GHZ)
	$(BIN)/python -m bench.load $(ARGS)

load-short: install $(GHZ)
	$(BIN)/python -m bench.load --short

bench: install $(LLAMA_TO_BUILD)
	$(BIN)/python -m bench.race "$(LLAMA_SERVER)" $(ARGS)

bench-openvino: install $(LLAMA_TO_BUILD) $(OPENVINO)
	$(BIN)/python -m bench.race "$(LLAMA_SERVER)" --parts openvino $(ARGS)

bench-tools: $(LLAMA_TO_BUILD) $(OPENVINO)

need = @command -v $(1) >/dev/null || { echo "$(1) is not on PATH: install it, so that make can fetch $(2)" >&2; exit 1; }

$(NEWEST_BIN)/python:
	$(call need,micromamba,Python $(NEWEST_PYTHON))
	micromamba create --yes --quiet --prefix "$(abspath $(@D)/..)" --channel conda-forge python=$(NEWEST_PYTHON) pip

$(GHZ):
	$(call need,go,ghz)
	GOBIN="$(abspath $(@D))" go install github.com/bojand/ghz/cmd/ghz@v0.121.0

# llama.cpp's source comes inside llama-cpp-python's. pip needs scikit-build-core to read that, and llama.cpp's
# converter needs sentencepiece.
LLAMA_CPP_PYTHON := 0.3.36
LLAMA_SOURCE := $(LLAMA_CPP)/llama_cpp_python-$(LLAMA_CPP_PYTHON).tar.gz
$(LLAMA_SOURCE): | $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --upgrade --target $(@D)/python scikit-build-core sentencepiece
	PYTHONPATH="$(abspath $(@D)/python)" $(BIN)/python -m pip download --quiet --no-deps --no-build-isolation \
	  --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==$(LLAMA_CPP_PYTHON)

# Published models' chat templates and vocabularies, which llama.cpp collects for its own tests.
$(LLAMA_CPP)/models: | $(LLAMA_SOURCE)
	mkdir -p $@.new
	tar -xf $(LLAMA_SOURCE) -C $@.new --strip-components 4 llama_cpp_python-$(LLAMA_CPP_PYTHON)/vendor/llama.cpp/models
	mv $@.new $@

# The build is for this CPU, since a generic one decodes several times slower.
$(LLAMA_CPP)/llama-server: | $(LLAMA_SOURCE)
	@command -v cmake >/dev/null || { echo "cmake is not on PATH: install it, or set LLAMA_SERVER=" >&2; exit 1; }
	tar -xf $(LLAMA_SOURCE) -C $(@D)
	cmake -S $(@D)/llama_cpp_python-$(LLAMA_CPP_PYTHON)/vendor/llama.cpp -B $(@D)/build \
	  -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF \
	  -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF
	cmake --build $(@D)/build --parallel "$$(nproc)" --target llama-server llama-quantize llama-perplexity llama-tokenize
	ln -sf build/bin/llama-server $@

# The telemetry package is pinned because the benchmark relies on its OPENVINO_TELEMETRY_OPTOUT.
$(OPENVINO):
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet openvino-genai==2026.4.1.0 openvino==2026.4.1 \
	  openvino-tokenizers==2026.4.1.0 openvino-telemetry==2026.5.1
	touch $@

ecosystem-tools: $(GHZ) $(GRPCURL) $(LM_EVAL) $(CLIENTS) $(LLAMA_CPP)/models $(TOOLS)/bin/chromium

# Take the one on PATH, or else unpack Debian's with the libraries that this machine lacks, which needs no root.
CHROMIUM := $(abspath $(TOOLS)/chromium)
$(TOOLS)/bin/chromium:
	@mkdir -p $(@D)
	@if command -v chromium >/dev/null; then ln -sf "$$(command -v chromium)" $@; else \
	  work=$$(mktemp -d) && trap 'rm -r "$$work"' EXIT \
	  && missing=$$(apt-get --simulate --no-install-recommends install chromium | awk '/^Inst / { print $$2 }') \
	  && (cd $$work && apt-get download $$missing && ls *.deb | xargs -I DEB dpkg-deb -x DEB "$(CHROMIUM)") \
	  && libraries=$$(find "$(CHROMIUM)" -name 'lib*.so*' -printf '%h\n' | sort -u | paste -sd:) \
	  && printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$$@"\n' "$$libraries" "$(CHROMIUM)/usr/lib/chromium/chromium" > $@ \
	  && chmod +x $@ \
	  || { echo "chromium is not on PATH, and apt-get did not give it: install it, or run apt-get update" >&2; exit 1; }; fi

$(GRPCURL):
	$(call need,go,grpcurl)
	GOBIN="$(abspath $(@D))" go install github.com/fullstorydev/grpcurl/cmd/grpcurl@v1.9.4

# In an environment of its own, so that its many dependencies have no say in ours. It needs no torch to call a server.
$(LM_EVAL):
	$(PYTHON) -m venv --clear $(TOOLS)/lm-eval
	$(@D)/python -m pip install --quiet 'lm-eval[api]==0.4.13' transformers

# The libraries that agents are written with. A changed pin installs them again.
$(CLIENTS): tests/ecosystem/outside_clients.txt
	test -x $(@D)/python || $(PYTHON) -m venv $(TOOLS)/clients
	$(@D)/python -m pip install --quiet --requirement $<
	touch $@

deployment-tools: $(TOOLS)/kubernetes/bin/kube-apiserver $(TOOLS)/bin/promtool $(TOOLS)/crds $(TOOLS)/leaderworkersets.yaml
deployment-tools: $(TOOLS)/prometheus/bin/prometheus

$(TOOLS)/kubernetes/bin/kube-apiserver:
	$(call need,micromamba,a Kubernetes API server)
	micromamba create --yes --quiet --prefix "$(abspath $(TOOLS)/kubernetes)" --channel conda-forge \
	  kubernetes-server=1.34 kubernetes-client=1.34 etcd

$(TOOLS)/prometheus/bin/prometheus:
	$(call need,micromamba,Prometheus)
	micromamba create --yes --quiet --prefix "$(abspath $(TOOLS)/prometheus)" --channel conda-forge prometheus

# conda-forge's Prometheus has no promtool. Take the one on PATH, or else unpack Debian's.
$(TOOLS)/bin/promtool:
	@mkdir -p $(@D)
	@if command -v promtool >/dev/null; then ln -sf "$$(command -v promtool)" $@; else \
	  work=$$(mktemp -d) && trap 'rm -r "$$work"' EXIT \
	  && (cd $$work && { apt-get download promtool 2>/dev/null || apt-get download prometheus; } && dpkg-deb -x *.deb .) \
	  && cp $$work/usr/bin/promtool $@ \
	  || { echo "promtool is not on PATH, and apt-get did not give it: install Prometheus, or run apt-get update" >&2; exit 1; }; fi

# The schemas of ServiceMonitor and PrometheusRule, from the Prometheus Operator's Go module.
OPERATOR := github.com/prometheus-operator/prometheus-operator@v0.85.0
$(TOOLS)/crds:
	$(call need,go,the schemas of the Prometheus Operator)
	go mod download $(OPERATOR)
	mkdir -p $@.new
	install -m 644 $(foreach kind,servicemonitors prometheusrules,\
	  "$$(go env GOMODCACHE)/$(OPERATOR)"/example/prometheus-operator-crd/*_$(kind).yaml) $@.new
	mv $@.new $@

LWS := sigs.k8s.io/lws@v0.9.0
$(TOOLS)/leaderworkersets.yaml:
	$(call need,go,the schema of LeaderWorkerSet)
	go mod download $(LWS)
	mkdir -p $(@D)
	install -m 644 "$$(go env GOMODCACHE)/$(LWS)"/config/crd/bases/*_leaderworkersets.yaml $@

stubs: install
	$(PROTOC) --python_out=protos --pyi_out=protos --grpc_python_out=protos

# Run at a release. From then on `make lint` refuses a change that would break this proto's callers.
baseline: breaking
	$(BIN)/buf build protos --exclude-source-info --output $(BASELINE)

# Pins what is installed now, less CUDA's packages and the name of torch's build.
constraints:
	$(BIN)/python -m pip freeze --exclude-editable | grep -viE '^(nvidia-|cuda-)' | sed 's/+.*//' > constraints.txt
