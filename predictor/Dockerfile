# From the repository's root:  docker build -f predictor/Dockerfile -t pixrelay-predictor .
#
#   (no target)          loads any model; --build-arg MODEL=OWNER/NAME bakes one in from the hub
#   --target no-torch    serves only ONNX files, and folders written by `pixrelay optimize`
#   --target optimized   no-torch, with MODEL optimized and baked in
ARG BASE_IMAGE=python:3.12-slim
# The stage, or a predictor image built earlier, that optimizes MODEL.
ARG OPTIMIZER=with-torch

# Up to "core", both Dockerfiles are the same, so that the images share those layers.
FROM ${BASE_IMAGE} AS base
# The official images ship the standard library uncompiled, and a read-only root can't cache it.
RUN python -m compileall -q -x '/(site-packages|tests?)/' \
      "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
 && python -m venv --without-pip --system-site-packages /opt/venv \
 && useradd --uid 10001 --user-group --create-home pixrelay
ENV PATH=/opt/venv/bin:$PATH PIXRELAY_HOST=0.0.0.0 PYTHONUNBUFFERED=1 \
    PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
EXPOSE 8080 8081

# Dependencies are installed apart from the code, so that a change of code keeps their layers.
FROM base AS core-list
COPY pyproject.toml /src/
RUN python -c "import tomllib; core = tomllib.load(open('/src/pyproject.toml', 'rb'))['project']; \
print(*core['dependencies'], *core['optional-dependencies']['tracing'], sep='\n')" > /core.txt

FROM base AS core
COPY --from=core-list /core.txt /opt/venv/
COPY requirements-lock.txt /opt/venv/lock.txt
# With SOURCE_DATE_EPOCH, bytecode is checked by hash, and not by a time that a layer may round.
RUN SOURCE_DATE_EPOCH=1600000000 python -m pip install -c /opt/venv/lock.txt -r /opt/venv/core.txt

FROM base AS predictor-list
ARG EXTRAS=transformers,torchserve
COPY predictor/pyproject.toml /src/
RUN python -c "import sys, tomllib; ours = tomllib.load(open('/src/pyproject.toml', 'rb'))['project']; \
extras = [line for name in sys.argv[1].replace(',', ' ').split() for line in ours['optional-dependencies'][name]]; \
print(*ours['dependencies'], *extras, sep='\n')" "$EXTRAS" > /all.txt \
 && grep -v ^pixrelay /all.txt > /torch.txt && grep -E '^(obstore|onnx|openvino|sentencepiece|tokenizers)' /all.txt > /openvino.txt

FROM base AS code
COPY . /src
# The build tools are locked too. pip reads the first variable for them, and from 25.3 the second.
RUN export PIP_CONSTRAINT=/src/requirements-lock.txt PIP_BUILD_CONSTRAINT=/src/requirements-lock.txt \
 && SOURCE_DATE_EPOCH=1600000000 python -m pip install --no-deps --root /code /src /src/predictor

FROM core AS openvino-dependencies
COPY --from=predictor-list /openvino.txt /opt/venv/
RUN SOURCE_DATE_EPOCH=1600000000 python -m pip install -c /opt/venv/lock.txt -r /opt/venv/openvino.txt

FROM openvino-dependencies AS torch-dependencies
# Empty takes pip's default torch, which is built for CUDA. A base that has torch keeps its own.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
COPY --from=predictor-list /torch.txt /opt/venv/
COPY requirements-torch.txt /opt/venv/
RUN export SOURCE_DATE_EPOCH=1600000000 \
 && { python -c 'import torch, torchvision' 2>/dev/null || python -m pip install --no-deps \
      ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} -r /opt/venv/requirements-torch.txt; } \
 && python -m pip install -c /opt/venv/lock.txt -r /opt/venv/torch.txt

FROM torch-dependencies AS with-torch
COPY --from=code /code/opt/venv /opt/venv

FROM openvino-dependencies AS no-torch
COPY --from=code /code/opt/venv /opt/venv
USER 10001:10001
ENTRYPOINT ["pixrelay", "predictor"]

FROM ${OPTIMIZER} AS optimizer
ARG MODEL=timm/resnet18.a1_in1k
USER 0
RUN --mount=type=secret,id=hf_token \
    HF_TOKEN_PATH=/run/secrets/hf_token pixrelay optimize --model "$MODEL" --output /optimized \
 && chmod -R a+rX /optimized

# STORAGE_URI is only the default model, so --model and a mounted model still win.
FROM no-torch AS optimized
COPY --from=optimizer /optimized /opt/model
ENV STORAGE_URI=/opt/model

FROM with-torch
ARG MODEL=
COPY predictor/bake_model.py /opt/venv/
RUN --mount=type=secret,id=hf_token [ -z "$MODEL" ] || { \
    HF_HOME=/tmp/hub HF_TOKEN_PATH=/run/secrets/hf_token HF_HUB_DISABLE_TELEMETRY=1 \
      python /opt/venv/bake_model.py "$MODEL" /opt/model \
 && chmod -R a+rX /opt/model && rm -r /tmp/hub; }
ENV STORAGE_URI=${MODEL:+/opt/model}
USER 10001:10001
ENTRYPOINT ["pixrelay", "predictor"]
