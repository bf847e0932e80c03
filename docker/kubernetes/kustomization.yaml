# Needs the Secrets kiln-server and kiln-valkey, and the image's name in your registry.
# docs/deploying.md has the steps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  # Each runs one tagged build. A release goes to green first, so running jobs keep blue's.
  - blue
  - green
  - service.yaml
  - valkey.yaml

labels:
  - pairs:
      app.kubernetes.io/part-of: kiln

configMapGenerator:
  - name: kiln
    envs: [kiln.env]
  - name: kiln-valkey
    files: [valkey.conf]
