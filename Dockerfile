# Redshard for AMD GPUs. docs/deployment.md lists the build arguments and what has been verified.

# "cpu" builds a small image without ROCm.
ARG DEVICE=rocm


# The ROCm wheel of torch carries the ROCm libraries, so only the compiler stage needs AMD's image.
FROM ubuntu:24.04 AS python
# Triton compiles its launchers at run time, with gcc and the Python headers.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates curl gcc libc6-dev python3.12-dev python3.12-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3.12 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1


FROM python AS cpu
RUN pip install torch==2.13.0+cpu --index-url https://download.pytorch.org/whl/cpu


FROM python AS torch
# This brings triton-rocm, at the one version that this torch requires.
RUN pip install torch==2.13.0+rocm7.2 --index-url https://download.pytorch.org/whl/rocm7.2


FROM rocm/dev-ubuntu-24.04:7.2.4-complete AS flash-attn
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        build-essential ca-certificates python3.12-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=torch /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:/opt/rocm/bin:$PATH
RUN pip install ninja==1.13.0 packaging==25.0 psutil==7.0.0 setuptools==80.9.0 wheel==0.45.1

ARG GPU_ARCHS="gfx90a;gfx942"
ARG MAX_JOBS
RUN python -c "import os, sys, torch; \
missing = set(os.environ['GPU_ARCHS'].split(';')) - set(torch.cuda.get_arch_list()); \
sys.exit(f'This torch has no kernels for {missing}' if missing else 0)"
# This release is commit 49774b31c8d1172a5b28f72e9aed0f322bf4ccba, and its source holds Composable
# Kernel. It has no RDNA targets: there, our own kernel takes the prompts.
RUN mkdir /wheels \
    && GPU_ARCHS=$(echo "$GPU_ARCHS" | tr ';' '\n' | grep -xE 'gfx(90a|942|950)' | paste -sd';') \
    && if [ -n "$GPU_ARCHS" ]; then \
        BUILD_TARGET=rocm FLASH_ATTENTION_FORCE_BUILD=TRUE pip wheel --verbose \
            --no-build-isolation --no-deps --wheel-dir /wheels flash-attn==2.8.3.post2; \
    fi


FROM torch AS rocm
# Importing the extension itself fails the build if it cannot load without AMD's image.
RUN --mount=from=flash-attn,source=/wheels,target=/wheels \
    python -c "import torch, triton" \
    && if [ -n "$(ls /wheels)" ]; then \
        pip install einops==0.8.1 /wheels/*.whl && python -c "import torch, flash_attn_2_cuda"; \
    fi
ENV HIP_FORCE_DEV_KERNARG=1


FROM python AS wheel
COPY . /src
RUN pip wheel --no-deps --wheel-dir /wheels /src


FROM ${DEVICE}
COPY deploy/image/requirements.txt /opt/requirements.txt
RUN pip install --no-deps --requirement /opt/requirements.txt
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --no-deps /wheels/*.whl && pip check && redshard serve --help

# A pod that names TGI's or vLLM's command, in place of the entry point, finds ours.
# Any user may write to the volume, and reach the cache that vLLM's users mount under /root.
COPY deploy/image/entrypoint.sh /usr/local/bin/entrypoint
RUN chmod 755 /usr/local/bin/entrypoint /root \
    && ln -s entrypoint /usr/local/bin/vllm \
    && ln -s entrypoint /usr/local/bin/text-generation-launcher \
    && useradd --uid 10001 --user-group --home-dir /data --no-create-home redshard \
    && install -d -m 755 /root/.cache \
    && install -d -m 1777 /data /run/redshard
# Libraries ask for the user's name, and a volume's owner has none here.
ENV USER=redshard
VOLUME /data
# TGI's arguments get the first port, and vLLM's the second.
EXPOSE 80 8000

# `redshard launch` notes the address that it took. The start period covers a first download,
# and the two minutes of tuning that follow it.
HEALTHCHECK --start-period=60m --interval=15s --timeout=5s --retries=8 \
    CMD curl --fail --silent --insecure --noproxy '*' --url "$(cat /run/redshard/health-url)"

# There is no USER: the entry point needs root for TGI's root-owned volume, and then gives it up.
ENTRYPOINT ["entrypoint"]
