# The workstation install as an image, for x86-64 and 64-bit Arm.
#
#   docker build -t pocketfed .
#   docker run --rm -it -v "$PWD:/project" pocketfed simulate experiment.toml --out run
FROM python:3.13-slim-bookworm

# make and Mosquitto are for the tests: docker run --rm --entrypoint make -w /opt/pocketfed pocketfed test
RUN apt-get update \
    && apt-get install --yes --no-install-recommends make mosquitto \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 pocketfed \
    && install --directory --owner pocketfed /opt/pocketfed /project

USER pocketfed
WORKDIR /opt/pocketfed
COPY --chown=pocketfed . .
RUN PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 python scripts/install.py

WORKDIR /project
ENTRYPOINT ["/opt/pocketfed/.venv/bin/pocketfed"]
CMD ["--help"]
