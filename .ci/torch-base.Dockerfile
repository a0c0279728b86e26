# CI can't reach PyTorch's index of CPU builds, and PyPI's CUDA build is 5.5 GB: use conda-forge's.
FROM localhost/python-base:local
RUN micromamba create -q -y -r /tmp/mamba -p /opt/conda -c conda-forge --ssl-verify /etc/ssl/certs/ca-certificates.crt \
      python=3.11 pip 'torchvision=0.28.0=cpu*' 'pytorch=*=cpu_generic*' \
 && rm -rf /tmp/mamba /root/.cache /opt/conda/include /opt/conda/lib/python3.11/site-packages/torch/include
# The rest lets a build reach the hub as this machine does.
ENV PATH=/opt/conda/bin:$PATH \
    SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt REQUESTS_CA_BUNDLE=/etc/ssl/certs/ca-certificates.crt \
    HF_HUB_DISABLE_XET=1 HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DOWNLOAD_TIMEOUT=300 HF_HUB_ETAG_TIMEOUT=1500000000
