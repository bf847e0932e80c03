# One primary with no persistence. While it is away, each replica compiles for itself.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kiln-valkey
spec:
  replicas: 1
  # Two at once would each grant the same lease.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: kiln-valkey}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kiln-valkey}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey:9.1
          command: [valkey-server, /etc/valkey/config/valkey.conf]
          ports:
            - {name: valkey, containerPort: 6379}
          resources:
            requests: {cpu: 500m, memory: 3Gi}
            limits: {memory: 3Gi}
          startupProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 1
            failureThreshold: 30
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/valkey/config, readOnly: true}
            - {name: credentials, mountPath: /etc/valkey/credentials, readOnly: true}
      volumes:
        - name: config
          configMap: {name: kiln-valkey}
        - name: credentials
          secret: {secretName: kiln-valkey}
---
apiVersion: v1
kind: Service
metadata:
  name: kiln-valkey
spec:
  selector: {app.kubernetes.io/name: kiln-valkey}
  ports:
    - {name: valkey, port: 6379}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kiln-valkey
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: kiln-valkey}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: kiln}
      ports:
        - port: 6379
