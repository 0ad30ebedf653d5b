# Stands in for a PyTorch Deep Learning Container: our CPU image, turned back to the old toolkit.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
RUN pip uninstall -y sageserve sagemaker-inference httptools orjson prometheus-client uvloop \
 && pip install --no-cache-dir sagemaker-pytorch-inference==2.0.25 'setuptools<82'
COPY entrypoint.py /usr/local/bin/dockerd-entrypoint.py
ENTRYPOINT ["python", "/usr/local/bin/dockerd-entrypoint.py"]
