# kind create cluster --config k8s/kind.yaml
# One node, because kind copies every loaded image into each node.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: pixrelay
nodes:
  - role: control-plane
