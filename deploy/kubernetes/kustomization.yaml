# Adds what only you can know to the printed manifests. Copy it, and then:
#
#     corkserve kubernetes TARGET --image IMAGE > manifests.yaml
#     kubectl apply -k .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - manifests.yaml
patches:
  # Each patch reaches every Deployment. Add `labelSelector: app.kubernetes.io/component=runner` or
  # a `name` to its target for fewer.
  - target: {kind: Deployment}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            # For the `restricted` Pod Security Standard. The image's USER must be a number.
            securityContext: {runAsNonRoot: true}
            # imagePullSecrets: [{name: registry}]
            # nodeSelector: {nvidia.com/gpu.product: NVIDIA-L4}
            # containers:
            #   - name: corkserve
            #     env: [{name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://collector:4318"}]
