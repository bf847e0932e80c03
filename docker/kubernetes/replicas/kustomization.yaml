# The replicas of one build. `blue` and `green` each make a copy.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - kiln.yaml
  - scaling.yaml
