# What docs/reference/deployment.md adds to an image for the script that the SDK's ModelBuilder writes.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
RUN pip install --no-cache-dir sagemaker-serve
