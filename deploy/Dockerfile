# From the repository's root: docker build -f deploy/Dockerfile -t acclimate .
FROM python:3.11-slim
# PyTorch's default build brings 4 GB of CUDA. For a pod with a GPU, name a build such as --build-arg TORCH=cu130.
ARG TORCH=cpu
RUN pip install --no-cache-dir --index-url "https://download.pytorch.org/whl/${TORCH}" torch torchvision
COPY pyproject.toml README.md LICENSE /build/
COPY src /build/src
# To accept HEIC images too: --build-arg EXTRAS=serve,timm,hf,heic
ARG EXTRAS=serve,timm,hf
RUN pip install --no-cache-dir "/build[${EXTRAS}]" && rm -r /build && useradd --create-home --uid 1000 acclimate
USER 1000
EXPOSE 8000
# Mount the model and its adapters at /fleet, and set ACCLIMATE_TOKEN.
ENTRYPOINT ["acclimate", "serve"]
CMD ["/fleet/base.safetensors", "--adapters", "/fleet/adapters", "--host", "0.0.0.0"]
