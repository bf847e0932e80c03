apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../replicas

nameSuffix: -green
labels:
  - pairs:
      app.kubernetes.io/instance: green
    includeSelectors: true

# Never reuse a tag: a pod that restarts would then change its build under a running job.
images:
  - name: kiln
    newTag: 0.1.0
