# Headless, so that the name gives every ready replica of both builds, and clients choose.
apiVersion: v1
kind: Service
metadata:
  name: kiln
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: kiln}
  ports:
    - {name: grpc, port: 50051}
    - {name: metrics, port: 9090}
