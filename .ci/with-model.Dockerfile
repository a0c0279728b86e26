# Bakes in a folder written by `pixrelay optimize`, as docs/tutorial.md describes.
FROM pixrelay-predictor:e2e-no-torch
COPY --chown=10001 model /opt/model
ENV STORAGE_URI=/opt/model
