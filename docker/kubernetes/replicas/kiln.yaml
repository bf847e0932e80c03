apiVersion: apps/v1
kind: Deployment
metadata:
  name: kiln
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: kiln}
  strategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kiln}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      automountServiceAccountToken: false
      # They would add variables that begin with KILN_, as our options do.
      enableServiceLinks: false
      # The drain's delay, and then the longest compile.
      terminationGracePeriodSeconds: 130
      nodeSelector: {kubernetes.io/arch: amd64}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: kiln}
      # No fsGroup: it would let a group write to the cache, which kiln then refuses to read.
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: kiln
          image: kiln
          envFrom:
            - configMapRef: {name: kiln}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9090}
          # The CPU limit sets the number of workers. Memory must cover 4 GiB for each and for a
          # reader, and 4 GiB for the server, or one huge compile could end the whole replica.
          resources:
            requests: {cpu: "4", memory: 4Gi, ephemeral-storage: 5Gi}
            limits: {cpu: "4", memory: 24Gi}
          # Kubernetes' own gRPC probe cannot speak TLS.
          startupProbe:
            exec: &health
              command: [kiln, health, --server, "unix:/var/lib/kiln/kiln.sock"]
            periodSeconds: 1
            timeoutSeconds: 6
            failureThreshold: 60
          readinessProbe:
            exec: *health
            periodSeconds: 5
            timeoutSeconds: 6
          # Not the health check: a replica with an expired certificate could not start again, and
          # its metrics and its memory cache would be gone.
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 15
            timeoutSeconds: 6
            failureThreshold: 4
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: credentials, mountPath: /etc/kiln, readOnly: true}
            - {name: state, mountPath: /var/lib/kiln}
      volumes:
        - name: credentials
          secret: {secretName: kiln-server}
        - name: state
          emptyDir: {sizeLimit: 5Gi}
