# psgd with MPICH and CPU torch. Build it from the root of the checkout:
#     docker build -f docker/Dockerfile -t psgd .

# Any glibc image whose python3 is 3.15 or later, and has venv.
ARG BASE=python:3.15-slim-bookworm

FROM ${BASE} AS build
# This folder, or one such as wheels/ or wheelhouse/ at the root of the checkout: see .dockerignore.
# If it holds wheels, the build uses them and no network.
ARG WHEELS=docker/wheels
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PATH=/psgd/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_FIND_LINKS=/wheels
WORKDIR /source
COPY ${WHEELS}/ /wheels/

# The requirements come before the source, so that a change to psgd does not install them again.
COPY setup.cfg constraints.txt ./
RUN python3 -m venv /psgd/venv \
    && if ls /wheels/*.whl >/dev/null 2>&1; then pip config --site set global.no-index true; fi \
    && python -c 'import configparser; c = configparser.ConfigParser(); c.read("setup.cfg"); \
print(c["options"]["install_requires"], c["options.extras_require"]["mpich"])' >requirements.txt \
    && pip install -c constraints.txt --no-deps --index-url "$TORCH_INDEX" torch \
    && pip install -c constraints.txt -r requirements.txt

COPY LICENSE README.md pyproject.toml ./
COPY psgd psgd
RUN pip install --no-deps --prefix /psgd-only .

FROM ${BASE}
COPY --from=build /psgd/venv /psgd/venv
COPY --from=build /psgd-only /psgd/venv
COPY docker/node.py /psgd/node.py
# The containers run as the caller's user, who has no entry in /etc/passwd; torch then needs USER.
ENV PATH=/psgd/venv/bin:$PATH HOME=/psgd/tmp TMPDIR=/psgd/tmp USER=psgd PYTHONHASHSEED=0
# Without the sticky bit, a server can replace the socket that another user's server left in the meeting's volume.
RUN chmod a+r /psgd/node.py && mkdir -m 1777 /psgd/tmp && mkdir -m 777 /psgd/meeting
USER 65534:65534
WORKDIR /psgd/tmp
CMD ["psgd", "--help"]
