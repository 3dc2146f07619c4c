# From the repository's root: docker build -f deploy/Dockerfile -t acclimate .
FROM python:3.11-slim
COPY pyproject.toml README.md LICENSE /build/
COPY src /build/src
# To accept HEIC images too: --build-arg EXTRAS=serve,timm,heic
ARG EXTRAS=serve,timm
RUN pip install --no-cache-dir "/build[${EXTRAS}]" && rm -r /build && useradd --create-home --uid 1000 acclimate
USER 1000
EXPOSE 8000
# Mount the model and its adapters at /fleet, and set ACCLIMATE_TOKEN.
ENTRYPOINT ["acclimate", "serve"]
CMD ["/fleet/base.safetensors", "--adapters", "/fleet/adapters", "--host", "0.0.0.0"]
