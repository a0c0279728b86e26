apiVersion: v2
name: pixrelay
description: Serve a PyTorch image model with a transformer and a predictor that scale separately
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.25.0-0"
keywords: [pytorch, inference, kserve, image-classification]
annotations:
  licenses: Apache-2.0
